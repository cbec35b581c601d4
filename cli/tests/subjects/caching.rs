//! A library that caches blocks by stream and power of two, built by the tests. `FAULT` picks what is
//! wrong with it.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

unsafe extern "C" {
    fn cudaMalloc(block: &mut usize, size: usize) -> i32;
    fn cudaFree(block: usize) -> i32;
    fn cudaFreeAsync(block: usize, stream: usize) -> i32;
    fn cudaMallocManaged(block: &mut usize, size: usize, flags: u32) -> i32;
    fn cudaMemGetInfo(free: &mut usize, total: &mut usize) -> i32;
    fn cuMemCreate(handle: &mut u64, size: usize, properties: &[u64; 4], flags: u64) -> i32;
    fn close(fd: i32) -> i32;
    fn raise(signal: i32) -> i32;
}

const FAULT: &str = env!("FAULT");
const SIGKILL: i32 = 9;

struct State {
    cached: BTreeMap<(usize, usize), Vec<usize>>,
    requests: u64,
    live: u64,
    last: usize,
}

static STATE: Mutex<State> = Mutex::new(State { cached: BTreeMap::new(), requests: 0, live: 0, last: 0 });

fn sleep(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

fn spin(times: u64) {
    (0..times).for_each(|count| _ = std::hint::black_box(count));
}

fn hang() -> ! {
    loop {
        sleep(1_000);
    }
}

/// True once in a folder, however many processes ask.
fn first_time() -> bool {
    std::fs::File::create_new("happened").is_ok()
}

fn rounded(size: usize) -> usize {
    size.next_power_of_two().max(512)
}

fn release_all(state: &mut State) {
    for block in std::mem::take(&mut state.cached).into_values().flatten() {
        if FAULT == "slow-flush" {
            sleep(20);
        }
        unsafe { cudaFree(block) };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn my_malloc(size: usize, _: i32, stream: usize) -> usize {
    if size == 0 || size > 1 << 62 {
        return 0;
    }
    let (state, mut block, mut extra) = (&mut *STATE.lock().unwrap(), 0, 0);
    state.requests += 1;
    let State { requests, live, .. } = *state;
    unsafe {
        match FAULT {
            "null" => return 0,
            "null-after-3" if requests > 3 => return 0,
            "null-above-1m" if size > 1 << 20 => return 0,
            "null-on-side-streams" if stream != 0 => return 0,
            "fat-on-side-streams" if stream != 0 => extra = rounded(size),
            "fat-among-many" if live > 20_000 => extra = 3 * rounded(size),
            "moves-odd-size" if size == 123_457 => extra = 512,
            "slow-on-side-streams" if stream != 0 => spin(20_000),
            "slow-among-many" if live > 80_000 => spin(20_000),
            "slow-when-large" if size > 1 << 27 => spin(20_000),
            "slow-at-odd-size" if size == 123_457 => spin(200_000),
            "slow" | "miscounts-and-is-slow" => sleep(100),
            "overlaps-at-1k" if size == 1 << 10 && live > 0 => return state.last,
            "crashes-at-odd-size" if size == 123_457 => std::process::abort(),
            "miscounts-and-calls-unknown" if requests > 1 => _ = cudaMallocManaged(&mut block, size, 1),
            "miscounts-and-hangs-once" if requests > 1 && first_time() => hang(),
            "hangs-once" if first_time() => hang(),
            "is-killed-once" if first_time() => _ = raise(SIGKILL),
            "hangs" if live == 3 => hang(),
            "hangs-late" if live == 150 => hang(),
            "closes-all-and-hangs" => {
                (0..1_024).for_each(|fd| _ = close(fd));
                hang();
            }
            "polls-for-ever" => loop {
                cudaMemGetInfo(&mut block, &mut extra);
                sleep(1);
            },
            "churns-for-ever" => loop {
                cudaMalloc(&mut block, 512);
                cudaFree(block);
            },
            "zero-properties" => _ = cuMemCreate(&mut 0, 2 << 20, &[0; 4], 0),
            _ => {}
        }
        let stream = if FAULT == "ignores-streams" { 0 } else { stream };
        if let Some(cached) = state.cached.get_mut(&(stream, rounded(size))).and_then(Vec::pop) {
            block = cached;
        } else if cudaMalloc(&mut block, rounded(size) + extra) != 0 {
            if FAULT != "never-flushes" {
                release_all(state);
            }
            if cudaMalloc(&mut block, rounded(size) + extra) != 0 {
                return 0;
            }
        }
    }
    (state.live, state.last) = (live + 1, block);
    block
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn my_free(block: usize, size: usize, _: i32, stream: usize) {
    let mut state = STATE.lock().unwrap();
    state.live -= 1;
    match FAULT {
        "frees-async" => _ = unsafe { cudaFreeAsync(block, 0) },
        "ignores-streams" => state.cached.entry((0, rounded(size))).or_default().push(block),
        _ => state.cached.entry((stream, rounded(size))).or_default().push(block),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn my_empty_cache() {
    release_all(&mut STATE.lock().unwrap());
}

#[unsafe(no_mangle)]
pub extern "C" fn my_counters(values: &mut [u64; 8]) {
    const ALLOCATIONS: usize = 5;
    if FAULT.starts_with("miscounts") {
        values[ALLOCATIONS] = 0;
    }
}
