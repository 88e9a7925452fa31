//! The collectives that are shaped like models.

#[path = "../host/support/model_cases.rs"]
mod cases;

#[test]
fn each_call_matches_its_reference() {
    crate::support::threads(2, |comm, stream| cases::all(comm, Some(stream)));
}
