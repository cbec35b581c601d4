//! Writes a shared library that has no code: each of its symbols is an absolute address in this process.
//!
//! So the shim needs no compiler and no file beside the binary, and it can have exactly the names,
//! soname and symbol version that a subject was linked against.

use object::write::elf::{FileHeader, ProgramHeader, Sym, Verdef, Writer};
use object::{Endianness, elf};

#[cfg(target_arch = "x86_64")]
const MACHINE: u16 = elf::EM_X86_64;
#[cfg(not(target_arch = "x86_64"))]
const MACHINE: u16 = elf::EM_AARCH64;

/// The library's bytes. As in the CUDA runtime, its one symbol version is named after it.
pub(super) fn library(soname: &str, symbols: &[(&str, usize)]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(Endianness::default(), true, &mut bytes);
    let own_name = writer.add_dynamic_string(soname.as_bytes());
    let names: Vec<_> =
        symbols.iter().map(|(name, _)| writer.add_dynamic_string(name.as_bytes())).collect();
    let count = symbols.len() as u32 + 1;

    writer.reserve_file_header();
    writer.reserve_program_headers(3);
    writer.reserve_null_dynamic_symbol_index();
    names.iter().for_each(|_| _ = writer.reserve_dynamic_symbol_index());
    let tables = [
        (elf::DT_SYMTAB, writer.reserve_dynsym()),
        (elf::DT_STRTAB, writer.reserve_dynstr()),
        (elf::DT_HASH, writer.reserve_hash(count * 2, count)),
        (elf::DT_VERSYM, writer.reserve_gnu_versym()),
        (elf::DT_VERDEF, writer.reserve_gnu_verdef(2, 2)),
        (elf::DT_VERDEFNUM, 2),
        (elf::DT_STRSZ, writer.dynstr_len()),
        (elf::DT_SYMENT, size_of::<elf::Sym64<Endianness>>()),
        (elf::DT_NULL, 0),
    ];
    let dynamic = writer.reserve_dynamic(tables.len() + 1) as u64;
    let end = writer.reserved_len() as u64;

    let header = FileHeader {
        os_abi: 0,
        abi_version: 0,
        e_type: elf::ET_DYN,
        e_machine: MACHINE,
        e_entry: 0,
        e_flags: 0,
    };
    writer.write_file_header(&header).expect("a vector has room");
    writer.write_align_program_headers();
    for (p_type, start, size, p_align) in [
        (elf::PT_LOAD, 0, end, 1 << 16),
        (elf::PT_DYNAMIC, dynamic, end - dynamic, 8),
        (elf::PT_GNU_STACK, 0, 0, 16),
    ] {
        writer.write_program_header(&ProgramHeader {
            p_type,
            p_flags: elf::PF_R | elf::PF_W,
            p_offset: start,
            p_vaddr: start,
            p_paddr: start,
            p_filesz: size,
            p_memsz: size,
            p_align,
        });
    }
    writer.write_null_dynamic_symbol();
    for (&name, &(_, address)) in names.iter().zip(symbols) {
        writer.write_dynamic_symbol(&Sym {
            name: Some(name),
            section: None,
            st_info: elf::STB_GLOBAL << 4 | elf::STT_FUNC,
            st_other: elf::STV_DEFAULT,
            st_shndx: elf::SHN_ABS,
            st_value: address as u64,
            st_size: 0,
        });
    }
    writer.write_dynstr();
    writer.write_hash(count * 2, count, |index| {
        Some(elf::hash(symbols[index.checked_sub(1)? as usize].0.as_bytes()))
    });
    writer.write_null_gnu_versym();
    names.iter().for_each(|_| writer.write_gnu_versym(elf::VER_NDX_GLOBAL));
    writer.write_align_gnu_verdef();
    for (index, flags) in [(1, elf::VER_FLG_BASE), (2, 0)] {
        writer.write_gnu_verdef(&Verdef {
            version: elf::VER_DEF_CURRENT,
            flags,
            index,
            aux_count: 1,
            name: own_name,
        });
    }
    writer.write_align_dynamic();
    writer.write_dynamic_string(elf::DT_SONAME, own_name);
    tables.into_iter().for_each(|(tag, value)| writer.write_dynamic(tag, value as u64));
    bytes
}
