//! The choice of a core is made once in a process, so each test of it runs in a process of its own.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::process::Command;

use covey_sys::*;

const PRETENDED_VERSION: c_int = 990_000;

fn in_a_new_process(test: &str, body: impl FnOnce()) {
    if env::var_os("ADOPT_TEST_CHILD").is_some() {
        return body();
    }
    let child = Command::new(env::current_exe().unwrap()).args(["--exact", test]).env("ADOPT_TEST_CHILD", "1").output();
    let report = String::from_utf8(child.unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}

/// A core of which only the version and the message may be called. Each `NUMBER` is another one.
fn pretended<const NUMBER: usize>(name: &CStr) -> *const c_void {
    extern "C" fn version() -> c_int {
        PRETENDED_VERSION
    }
    extern "C" fn message<const NUMBER: usize>() -> *const c_char {
        [c"first", c"second"][NUMBER].as_ptr()
    }
    if name == c"covey_error_message" { message::<NUMBER> as *const c_void } else { version as *const c_void }
}

fn offer(lookup: impl FnMut(&CStr) -> *const c_void) -> Result<(), AdoptError> {
    // SAFETY: after an adoption these tests call only the two functions that have their proper types.
    unsafe { adopt(lookup) }
}

fn version_and_message() -> (c_int, String) {
    // SAFETY: neither takes an argument, and the message is a C string.
    unsafe { (covey_version(), CStr::from_ptr(covey_error_message()).to_string_lossy().into()) }
}

#[test]
fn calls_go_to_the_first_complete_core() {
    in_a_new_process("calls_go_to_the_first_complete_core", || {
        let old = |name: &CStr| if name == c"covey_send" { std::ptr::null() } else { pretended::<1>(name) };
        assert_eq!(offer(old), Err(AdoptError::Missing("covey_send")));
        assert_eq!(has_core(), cfg!(feature = "link"));
        assert_eq!(offer(pretended::<0>), Ok(()));
        assert_eq!(offer(pretended::<0>), Ok(()));
        assert_eq!(offer(pretended::<1>), Err(AdoptError::InUse));
        assert!(has_core());
        assert_eq!(version_and_message(), (PRETENDED_VERSION, "first".into()));
    });
}

#[cfg(feature = "link")]
#[test]
fn a_call_before_adoption_settles_on_the_linked_core() {
    in_a_new_process("a_call_before_adoption_settles_on_the_linked_core", || {
        let linked = COVEY_VERSION_MAJOR * 10000 + COVEY_VERSION_MINOR * 100 + COVEY_VERSION_PATCH;
        assert_eq!(version_and_message().0, linked);
        assert_eq!(offer(pretended::<0>), Err(AdoptError::InUse));
        assert_eq!(version_and_message().0, linked);
    });
}

#[cfg(not(feature = "link"))]
#[test]
fn a_call_without_a_core_fails_and_settles_nothing() {
    in_a_new_process("a_call_without_a_core_fails_and_settles_nothing", || {
        // SAFETY: it takes no argument.
        assert_eq!(unsafe { covey_group_begin() }, COVEY_ERROR_UNAVAILABLE);
        assert!(version_and_message().1.contains("links no core"));
        assert_eq!(offer(pretended::<0>), Ok(()));
        assert_eq!(version_and_message().0, PRETENDED_VERSION);
    });
}
