use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

use crate::support::*;
use crate::table::*;

const BYTES: usize = 2 << 20;

fn create(gpu: i32) -> u64 {
    let location = Location { kind: LOCATION_DEVICE, id: gpu };
    let properties = AllocationProperties {
        kind: ALLOCATION_PINNED,
        handle_types: HANDLE_TYPE_POSIX_FD,
        location,
        before: [0; 9],
        is_rdma_capable: false,
        after: [0; 6],
    };
    get!(cuMemCreate(BYTES, &properties, 0))
}

/// Maps memory for a GPU and releases its handle.
fn map(handle: u64, gpu: i32) -> Result<Address, Status> {
    let address = get!(cuMemAddressReserve(BYTES, 0, 0, 0));
    call!(cuMemMap(address, BYTES, 0, handle, 0));
    call!(cuMemRelease(handle));
    let access = Access { location: Location { kind: LOCATION_DEVICE, id: gpu }, flags: ACCESS_READ_WRITE };
    match status!(cuMemSetAccess(address, BYTES, &access, 1)) {
        0 => Ok(address),
        error => Err(error),
    }
}

#[test]
fn another_process_writes_to_exported_memory_if_peer_access_works() {
    if is_child() {
        enter(1);
        // The descriptor is standard input.
        let mapped = map(get!(cuMemImportFromShareableHandle(null_mut(), HANDLE_TYPE_POSIX_FD)), 1);
        assert_eq!(mapped.is_err(), std::env::var("OXCCL_SIM_PEER_ACCESS").unwrap() == "no");
        if let Ok(address) = mapped {
            call!(cuMemsetD32Async(address, 42, 1, null_mut()));
            call!(cuCtxSynchronize());
        }
        return;
    }
    enter(0);
    let (handle, mut descriptor) = (create(0), -1);
    call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), handle, HANDLE_TYPE_POSIX_FD, 0));
    // SAFETY: the exported descriptor is the caller's.
    let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
    let address = map(handle, 0).unwrap();
    for (access, arrives) in [("no", false), ("broken", false), ("yes", true)] {
        let settings = [("OXCCL_SIM_GPUS", "2"), ("OXCCL_SIM_PEER_ACCESS", access)];
        run_child(&settings, descriptor.try_clone().unwrap().into());
        assert_eq!(read(address, 1, new_stream()) == [42], arrives, "{access}");
    }
}

#[test]
fn memory_is_dirty_known_and_counted_while_it_lives() {
    if !in_child(&[]) {
        return;
    }
    enter(0);
    let free = || -> usize { get!(cuMemGetInfo_v2(&mut 0)) };
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let memory_type = |address| {
        let mut value = 0u32;
        (status!(cuPointerGetAttribute((&raw mut value).cast(), POINTER_MEMORY_TYPE, address)), value)
    };
    let before = (free(), descriptors());
    let (mapped, plain) = (map(create(0), 0).unwrap(), get!(cuMemAlloc_v2(100)));
    // Its creator's mapping keeps a descriptor, so that the memory can be shared again.
    assert_eq!((free() + BYTES + 100, descriptors() - 1), before);
    for address in [mapped, plain] {
        assert!(!read(address, 25, null_mut()).contains(&0));
        assert_eq!(memory_type(address + 99), (0, 2));
    }
    assert_eq!(status!(cuMemsetD32Async(plain, 0, 26, null_mut())), ERROR_INVALID_VALUE);

    call!(cuMemUnmap(mapped, BYTES));
    call!(cuMemAddressFree(mapped, BYTES));
    call!(cuMemFree_v2(plain));
    assert_eq!(free(), before.0);
    assert_eq!([memory_type(mapped), memory_type(plain)], [(ERROR_INVALID_VALUE, 0); 2]);
}
