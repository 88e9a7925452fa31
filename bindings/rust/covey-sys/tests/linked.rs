//! What a core that is linked statically could lose: its constructors, and its thread-local storage.

use std::ffi::{CStr, c_int};
use std::{ptr, thread};

use covey_sys::*;

unsafe extern "C" {
    fn fork() -> c_int;
    fn waitpid(process: c_int, status: *mut c_int, options: c_int) -> c_int;
    safe fn alarm(seconds: u32) -> u32;
    safe fn _exit(status: c_int) -> !;
}

#[test]
fn a_forked_child_may_not_use_its_parents_communicator() {
    let (mut comm, mut status) = (ptr::null_mut(), -1);
    // SAFETY: the pointers are valid, and the child makes one call that the core allows there and leaves at once.
    unsafe {
        assert_eq!(covey_comm_create_all(1, ptr::null(), ptr::null(), &mut comm), COVEY_OK);
        let child = fork();
        if child == 0 {
            alarm(60);
            _exit(c_int::from(covey_barrier(comm, ptr::null()) != COVEY_ERROR_STATE));
        }
        assert_eq!(waitpid(child, &mut status, 0), child);
        assert_eq!(covey_barrier(comm, ptr::null()), COVEY_OK);
        assert_eq!(covey_comm_close(comm), COVEY_OK);
    }
    assert_eq!(status, 0);
}

#[test]
fn each_thread_has_its_own_error_message() {
    // SAFETY: the message is a C string, and is copied before this thread's next call.
    let message = || unsafe { CStr::from_ptr(covey_error_message()) }.to_owned();
    // SAFETY: it takes no argument.
    assert_eq!(unsafe { covey_group_cancel() }, COVEY_ERROR_STATE);
    let mine = message();
    let other = thread::spawn(move || {
        // SAFETY: a null pointer is refused.
        assert_eq!(unsafe { covey_unique_id_create(ptr::null_mut()) }, COVEY_ERROR_ARGUMENT);
        message()
    });
    assert_ne!(other.join().unwrap(), mine);
    assert_eq!(message(), mine);
}
