//! Policy names and settings strings (R44-R48, V2-V6).

use allocheck_model::policy::{Family, Settings};
use allocheck_model::{Bytes, Policy};

fn settings(text: &str) -> Settings {
    text.parse::<Policy>().unwrap_or_else(|error| panic!("{text}: {error}")).settings().clone()
}

#[test]
fn names_and_versions_pick_a_family() {
    for (text, family) in [
        ("documented", Family::Documented),
        ("pytorch", Family::Pytorch2_11),
        ("PyTorch@2.5.1", Family::Pytorch2_5),
        ("pytorch@2.11.0+cu130", Family::Pytorch2_11),
        ("pytorch@2.16,", Family::Pytorch2_16),
    ] {
        assert_eq!(text.parse::<Policy>().unwrap().family(), family, "{text}");
    }
}

#[test]
fn the_parser_is_as_lax_as_pytorchs() {
    for (conf, mib) in [
        (" max_split _size_mb : 128 ,", 128),
        ("max_split_size_mb,128", 128),
        ("max_split_size_mb:128abc", 128),
        ("max_split_size_mb:64.9", 64),
        ("max_split_size_mb:32,max_split_size_mb:64", 64),
        ("max_split_size_mb:-1", (1 << 44) - 1),
        ("max_split_size_mb:12,large_segment_size_mb:12", 12),
        ("pinned_num_register_threads:8,backend:native,max_split_size_mb:20", 20),
    ] {
        assert_eq!(settings(&format!("pytorch,{conf}")).max_split, Bytes::mib(mib), "{conf}");
    }
}

#[test]
fn division_lists_leave_the_slots_between_bounds_empty() {
    let table = |name: &str, list: &str| {
        settings(&format!("{name},roundup_power2_divisions:{list}")).divisions
    };
    assert_eq!(table("pytorch", "4"), [4; 16]);
    assert_eq!(table("pytorch", "[2:1,16:2,64:4,>:8]")[..9], [1, 1, 0, 0, 2, 0, 4, 8, 8]);
    assert_eq!(table("pytorch@2.5", "[2:1,16:2,64:4,>:8]")[..9], [1, 1, 0, 0, 2, 0, 8, 8, 8]);
    assert_eq!(table("pytorch", "[>:2]")[..3], [0, 2, 2]);
    assert_eq!(table("pytorch", "[65536:4,>:2]"), [4; 16]);
}

#[test]
fn a_change_at_run_time_resets_some_settings_and_keeps_others() {
    let before: Policy =
        "pytorch,expandable_segments:True,large_segment_size_mb:32,max_split_size_mb:64"
            .parse()
            .unwrap();
    let after = before.reconfigured("").unwrap();
    assert_eq!(
        *after.settings(),
        settings("pytorch,expandable_segments:True,large_segment_size_mb:32")
    );
}

#[test]
fn a_mistake_is_named() {
    for (text, message) in [
        ("pytroch", "did you mean `pytorch`?"),
        ("pytorch@2.1", "the modelled versions are pytorch@2.5, pytorch@2.11, pytorch@2.16"),
        ("pytorch,max_split_size:64", "did you mean `max_split_size_mb`?"),
        ("pytorch,expandable_segment:True", "did you mean `expandable_segments`?"),
        ("pytorch,max_split_size_mb=64", "did you mean `max_split_size_mb:64`?"),
        ("pytorch,expandable_segments:true", "must be True or False"),
        ("pytorch,max_split_size_mb:19", "at least 20"),
        ("pytorch@2.5,max_split_size_mb:20", "at least 21"),
        ("pytorch@2.5,max_split_size_mb,128", "key:value"),
        ("pytorch@2.5,large_segment_size_mb:32", "has no setting"),
        ("documented,max_split_size_mb:64", "has no setting"),
        ("pytorch,large_segment_size_mb:10", "at least 11"),
        ("pytorch,large_segment_size_mb:11,expandable_segments:True", "must be even"),
        ("pytorch,garbage_collection_threshold:1", "below 1"),
        ("pytorch,roundup_power2_divisions:3", "a power of two"),
        ("pytorch,roundup_power2_divisions:[3:2]", "a power of two"),
        ("pytorch,roundup_power2_divisions:[2:2", "key:value"),
        ("pytorch,backend:cudaMallocAsync", "replaces the whole policy"),
    ] {
        let error = text.parse::<Policy>().unwrap_err().to_string();
        assert!(error.contains(message), "{text}: {error}");
    }
}
