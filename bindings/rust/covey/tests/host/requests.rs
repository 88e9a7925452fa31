//! A request's buffers outlive its work, whatever becomes of the request.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use covey::{Communicator, ErrorKind, Op, Request};

use crate::support::{alone, config, eventually, expect_error, pattern, pattern_sum, watchdog};

const LEN: usize = 100_003;

/// What became of a payload.
#[derive(Default)]
struct Fate {
    drops: AtomicUsize,
    drops_with_the_result: AtomicUsize,
}

impl Fate {
    fn counts(&self) -> (usize, usize) {
        (self.drops.load(Ordering::SeqCst), self.drops_with_the_result.load(Ordering::SeqCst))
    }
}

/// It has elements of its own as well, which would move with it.
struct Payload {
    on_heap: Vec<u32>,
    inline: [u32; 5],
    fate: Arc<Fate>,
    panics: bool,
}

impl Drop for Payload {
    fn drop(&mut self) {
        let has_result = self.on_heap == pattern_sum::<u32>(2, LEN, 0) && self.inline == [2; 5];
        self.fate.drops_with_the_result.fetch_add(has_result.into(), Ordering::SeqCst);
        self.fate.drops.fetch_add(1, Ordering::SeqCst);
        assert!(!self.panics, "on purpose");
    }
}

fn start(comm: &Communicator, panics: bool) -> (Request<Payload>, Arc<Fate>) {
    let fate = Arc::<Fate>::default();
    let payload = Payload { on_heap: pattern(comm.rank(), LEN, 0), inline: [1; 5], fate: fate.clone(), panics };
    let request = covey::start(payload, |group, payload| {
        group.on(comm).all_reduce(&mut payload.on_heap, Op::Sum)?;
        group.on(comm).all_reduce(&mut payload.inline, Op::Sum)
    });
    (request.unwrap(), fate)
}

/// Gives rank 0's request to `abandon` before rank 1 has begun, and returns what became of its payload.
fn finish_after(comms: &[Communicator], panics: bool, abandon: fn(Request<Payload>)) -> Arc<Fate> {
    let (request, fate) = start(&comms[0], panics);
    assert!(!request.is_done());
    abandon(request);
    std::thread::sleep(Duration::from_millis(30));
    assert_eq!(fate.counts(), (0, 0), "the buffers were dropped while the core had them");
    let (request, peers_fate) = start(&comms[1], false);
    drop(request.wait().unwrap());
    assert_eq!(peers_fate.counts(), (1, 1));
    comms[0].synchronize().unwrap();
    fate
}

fn cancel(mut request: Request<Payload>) {
    assert!(Pin::new(&mut request).poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

/// The request has the last reference to a task whose destructor panics.
fn cancel_with_a_panic(mut request: Request<Payload>) {
    struct Task;
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            unreachable!("it is cancelled before the work ends");
        }
    }
    impl Drop for Task {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }
    assert!(Pin::new(&mut request).poll(&mut Context::from_waker(&Arc::new(Task).into())).is_pending());
}

fn check_abandoned_requests() {
    let comms = config().create_all(2).unwrap();
    let forgotten = finish_after(&comms, false, mem::forget);
    for abandon in [drop, cancel, cancel_with_a_panic] {
        let fate = finish_after(&comms, false, abandon);
        eventually("the buffers are dropped, with the result", || fate.counts() == (1, 1));
    }
    drop(comms);
    assert_eq!(forgotten.counts(), (0, 0));
}

#[test]
fn a_forgotten_dropped_or_cancelled_request_keeps_its_buffers_until_its_work_ends() {
    let _watchdog = watchdog();
    check_abandoned_requests();
}

#[test]
fn an_abandoned_request_keeps_its_buffers_across_hosts() {
    alone(&[("COVEY_PRETEND_HOSTS", "2")], || {
        check_abandoned_requests();
        Ok(())
    });
}

#[test]
fn a_dropped_requests_buffers_are_dropped_after_a_failure_too() {
    let _watchdog = watchdog();
    let comms = config().create_all(2).unwrap();
    let (_, fate) = start(&comms[0], false);
    comms[1].abort();
    eventually("the buffers are dropped", || fate.counts() == (1, 0));
}

#[test]
fn close_reports_the_failure_of_a_dropped_request() {
    let _watchdog = watchdog();
    for is_dropped_first in [true, false] {
        let [comm, peer] = config().create_all(2).unwrap().try_into().unwrap();
        let (request, fate) = start(&comm, false);
        let request = (!is_dropped_first).then_some(request);
        peer.abort();
        std::thread::sleep(Duration::from_millis(150));
        drop(request);
        eventually("the buffers are dropped", || fate.counts() == (1, 0));
        expect_error(comm.close(), ErrorKind::Aborted, "rank 1");
    }
}

#[test]
fn a_payload_that_panics_as_it_is_dropped_harms_no_other_request() {
    let _watchdog = watchdog();
    let comms = config().create_all(2).unwrap();
    for panics in [true, false] {
        let fate = finish_after(&comms, panics, drop);
        eventually("the buffers are dropped", || fate.counts() == (1, 1));
    }
}

#[test]
fn a_request_ends_on_another_thread_after_its_communicator() {
    let _watchdog = watchdog();
    let comms = config().create_all(2).unwrap();
    let [(first, fate), (second, peers_fate)] = [0, 1].map(|rank| start(&comms[rank], false));
    comms.into_iter().for_each(|comm| comm.close().unwrap());
    assert!(first.is_done() && fate.counts() == (0, 0));
    std::thread::spawn(|| drop(first.order().unwrap())).join().unwrap();
    drop(second);
    assert_eq!([fate.counts(), peers_fate.counts()], [(1, 1); 2]);
}

#[test]
fn a_request_on_a_failed_communicator_returns_its_buffers() {
    let _watchdog = watchdog();
    let comms = config().create_all(2).unwrap();
    let pending = comms[0].start().all_gather(vec![4], vec![0; 2]).unwrap();
    comms[0].abort();
    let failed = pending.wait().unwrap_err();
    assert_eq!((failed.error.kind(), &failed.buffers.0), (ErrorKind::Aborted, &vec![4]));
    let refused = comms[0].start().all_reduce(failed.buffers.0, Op::Sum).unwrap_err();
    assert_eq!(refused.buffers, [4]);
    expect_error(Err::<(), _>(refused), ErrorKind::Aborted, "rank 0");
}

/// The healthy rank's peer comes late, so a request that ended with the failure would give up a buffer that is in use.
#[test]
fn a_request_on_two_communicators_ends_only_when_both_are_done() {
    let _watchdog = watchdog();
    let [failing, healthy] = [(); 2].map(|()| config().create_all(2).unwrap());
    let request = covey::start((0, 0), |group, (lost, received)| {
        group.on(&failing[0]).recv(lost, 1, 0)?;
        group.on(&healthy[0]).recv(received, 1, 0)
    });
    let request = request.unwrap();
    failing[1].abort();
    std::thread::sleep(Duration::from_millis(150));
    assert!(!request.is_done());
    healthy[1].send(&8, 0, 0).unwrap();
    let failed = request.wait().unwrap_err();
    assert_eq!((failed.error.kind(), failed.buffers.1), (ErrorKind::Aborted, 8));
}
