//! A library with no cache, built by the tests. `FAULT` picks what goes wrong at a request of 3 to 4 MiB
//! that follows another request.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

unsafe extern "C" {
    fn cudaMalloc(block: &mut usize, size: usize) -> i32;
    fn cudaFree(block: usize) -> i32;
    fn cudaMallocManaged(block: &mut usize, size: usize, flags: u32) -> i32;
    fn close(fd: i32) -> i32;
}

static REQUESTS: AtomicUsize = AtomicUsize::new(0);
static SPARE: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Looks at the top of the list, and takes it only later.
fn take_spare_carelessly() -> Option<usize> {
    let top = SPARE.lock().unwrap().last().copied();
    std::thread::yield_now();
    top.inspect(|_| _ = SPARE.lock().unwrap().pop())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn direct_malloc(size: usize, _: i32, stream: usize) -> usize {
    let (mut block, fault) = (0, env!("FAULT"));
    let triggered = REQUESTS.fetch_add(1, Relaxed) > 0 && (3 << 20..4 << 20).contains(&size);
    let pooled = fault == "race" && stream == 0 && (1..=4096).contains(&size);
    unsafe {
        match fault {
            "chatter" => {
                println!("{{\"size\": {size}}}");
                eprintln!("asked for {size}");
            }
            "segfault" if triggered => std::ptr::write_volatile(8 as *mut u8, 1),
            "abort" if triggered => {
                eprintln!("the books are wrong");
                std::process::abort();
            }
            "exit" if triggered => std::process::exit(0),
            "loop" if triggered => loop {
                std::hint::spin_loop();
            },
            "driver-loop" if triggered => while cudaMalloc(&mut block, 1 << 60) != 0 {},
            "unknown-call" if triggered => _ = cudaMallocManaged(&mut block, size, 1),
            "closes-stdio" => (0..3).for_each(|fd| _ = close(fd)),
            _ => {}
        }
        if let Some(spare) = pooled.then(take_spare_carelessly).flatten() {
            return spare;
        }
        cudaMalloc(&mut block, if pooled { 4096 } else { size });
    }
    block
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn direct_free(block: usize, size: usize, _: i32, stream: usize) {
    match env!("FAULT") == "race" && stream == 0 && size <= 4096 {
        true => SPARE.lock().unwrap().push(block),
        false => _ = unsafe { cudaFree(block) },
    }
}
