//! The ways to create a communicator. Those that open a port run alone, where the interface is the loopback.

use std::net::TcpListener;
use std::sync::{Barrier, Mutex};
use std::time::Duration;
use std::{io, thread};

use covey::{Communicator, Error, ErrorKind, Op, Result, UniqueId};

use crate::support::{alone, config, eventually, expect_error, expect_passed, launch, processes, threads, watchdog};

fn on_threads<R: Send>(size: usize, work: impl Fn(usize) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let work = &work;
        let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || work(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn expect_job(size: usize, create: impl Fn(usize) -> Result<Communicator> + Sync) {
    on_threads(size, |rank| {
        let (comm, mut ranks) = (create(rank).unwrap(), vec![0usize; size]);
        comm.all_gather(&rank, &mut ranks).unwrap();
        assert_eq!((comm.rank(), comm.size(), ranks), (rank, size, Vec::from_iter(0..size)));
        comm.close().unwrap();
    });
}

#[test]
fn a_communicator_describes_itself() {
    let _watchdog = watchdog();
    let name = "a \"name\"; <é>";
    let comms = config().name(name).create_all(2).unwrap();
    let comm = &comms[1];
    assert_eq!((comm.rank(), comm.size(), comm.local_rank(), comm.local_size()), (1, 2, 1, 2));
    assert_eq!((comm.host_count(), comm.hosts(), comm.transport(), comm.device()), (1, vec![0, 0], "".into(), None));
    assert_eq!(comm.name(), name);
    assert!(format!("{comm:?}").contains("rank: 1, size: 2") && comm.is_ready().unwrap());
}

#[test]
fn ranks_meet_by_a_local_id_that_travels_as_text_or_bytes() {
    let _watchdog = watchdog();
    let id = UniqueId::local().unwrap();
    let copies = [id.clone(), format!("{id}\n").parse().unwrap(), UniqueId::from_bytes(id.to_bytes())];
    expect_job(3, |rank| config().create(&copies[rank], rank, 3));
    assert!(!format!("{id:?}").contains(&id.to_string()[..16]), "its secret must stay out of logs");
    for bad in ["", "12", &"é".repeat(UniqueId::BYTES), &format!("{id}0")] {
        expect_error(bad.parse::<UniqueId>(), ErrorKind::Argument, "hex digits");
    }
}

#[test]
fn ranks_meet_by_a_public_id_and_by_an_address() {
    alone(&[("COVEY_SECRET", "what the ranks of this test know")], || {
        let id = UniqueId::new()?;
        expect_job(2, |rank| Communicator::create(&id, rank, 2));
        let address = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).unwrap().to_string();
        expect_job(2, |rank| Communicator::connect(&address, rank, 2));
        Ok(())
    });
}

#[test]
fn ranks_meet_through_the_callers_all_gather() {
    alone(&[], || {
        let (pieces, barrier) = (Mutex::new(vec![Vec::new(); 3]), Barrier::new(3));
        expect_job(3, |rank| {
            config().create_through(rank, 3, |mine| {
                pieces.lock().unwrap()[rank] = mine.to_vec();
                barrier.wait();
                let all = pieces.lock().unwrap().concat();
                barrier.wait();
                Ok(all)
            })
        });
        threads(2, |parent| {
            let child = config().create_through(parent.rank(), 2, |mine| Ok(parent.all_gather_vec(mine)?.concat()))?;
            child.barrier()
        });
        Ok(())
    });
}

#[test]
fn an_all_gather_that_fails_panics_or_gives_the_wrong_size_fails_the_creation() {
    alone(&[], || {
        let failed = config().create_through(0, 2, |_| Err(Error::other(io::Error::other("no store"))));
        assert!(expect_error(failed, ErrorKind::Other, "no store").downcast_ref::<io::Error>().is_some());
        expect_error(config().create_through(0, 2, |_| panic!("on purpose")), ErrorKind::Other, "panicked: on purpose");
        for copies in [0, 1, 3] {
            let made = config().create_through(0, 2, |mine| Ok(mine.repeat(copies)));
            expect_error(made, ErrorKind::Argument, "from each of the 2 ranks");
        }
        Ok(())
    });
}

#[test]
fn bad_places_and_options_are_refused() {
    let (_watchdog, id) = (watchdog(), UniqueId::local().unwrap());
    for (made, words) in [
        (config().create(&id, 2, 2), "rank 2"),
        (config().create(&id, 0, 0), "size is 0"),
        (config().create(&id, 1 << 32, 2), "the rank is 4294967296"),
        (config().create(&id, 0, usize::MAX), "the size"),
        (config().device(usize::MAX).create(&id, 0, 1), "the device"),
        (config().devices([0, 1]).create(&id, 0, 1), "one GPU"),
        (config().max_blocks(usize::MAX).create(&id, 0, 1), "max_blocks"),
        (config().name("a\0").create(&id, 0, 1), "the name has a NUL"),
        (config().connect("127.0.0.1", 0, 2), "127.0.0.1"),
        (config().connect("127.0.0.1:\0", 0, 2), "the address has a NUL"),
    ] {
        expect_error(made, ErrorKind::Argument, words);
    }
    expect_error(config().create_all(0), ErrorKind::Argument, "size is 0");
    expect_error(covey::spawn(usize::MAX, |_| Ok(())), ErrorKind::Argument, "pass fewer");
}

#[test]
fn a_setting_is_read_as_meant_or_refused_by_name() {
    for timeout in [" 50 MS ", "soon"] {
        alone(&[("COVEY_TIMEOUT", timeout)], || {
            let outcome = Communicator::create_all(2).and_then(|comms| comms[0].barrier());
            match std::env::var("COVEY_TIMEOUT").unwrap().as_str() {
                "soon" => expect_error(outcome, ErrorKind::Argument, "COVEY_TIMEOUT"),
                _ => expect_error(outcome, ErrorKind::Timeout, "barrier"),
            };
            Ok(())
        });
    }
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    let (_watchdog, id) = (watchdog(), UniqueId::local().unwrap());
    let made = config().connect_timeout(Duration::from_millis(100)).create(&id, 0, 2);
    assert_eq!(expect_error(made, ErrorKind::Timeout, "rank 1").ranks(), [1]);
}

#[test]
fn a_rank_that_is_claimed_twice_is_named() {
    let (_watchdog, id) = (watchdog(), UniqueId::local().unwrap());
    for made in on_threads(3, |index| config().create(&id, index.min(1), 3)) {
        assert_eq!(made.unwrap_err().ranks(), [1]);
    }
}

#[test]
fn ranks_with_different_settings_are_refused() {
    let ranks = launch(2, &[], |rank| {
        // SAFETY: no other thread reads the environment before the first communicator exists.
        unsafe { std::env::set_var("COVEY_ORDER", ["fixed", "any"][rank]) };
        expect_error(config().init(), ErrorKind::Mismatch, "COVEY_ORDER");
        Ok(())
    });
    ranks.iter().for_each(|rank| _ = expect_passed(rank));
}

#[test]
fn one_thread_creates_all_ranks_without_blocking() {
    let (_watchdog, id) = (watchdog(), UniqueId::local().unwrap());
    let first = config().blocking(false).create(&id, 0, 2).unwrap();
    assert_eq!((first.rank(), first.size(), first.is_ready().unwrap()), (0, 2, false));
    expect_error(first.broadcast(&mut [0], 2), ErrorKind::Argument, "the root is 2");
    let second = config().blocking(false).create(&id, 1, 2).unwrap();
    eventually("both are ready", || first.is_ready().unwrap() && second.is_ready().unwrap());
    let requests = [&first, &second].map(|comm| comm.start().all_reduce(1, Op::Sum).unwrap());
    assert_eq!(requests.map(|request| request.wait().unwrap()), [2, 2]);
}

#[test]
fn a_creation_is_cancelled_by_an_abort_or_a_drop() {
    let _watchdog = watchdog();
    let endless = config().blocking(false).connect_timeout(Duration::MAX);
    for rank in 0..2 {
        drop(endless.create(&UniqueId::local().unwrap(), rank, 2).unwrap());
        let comm = endless.create(&UniqueId::local().unwrap(), rank, 2).unwrap();
        let handle = comm.abort_handle();
        thread::spawn(move || handle.abort());
        expect_error(comm.barrier(), ErrorKind::Aborted, "abort");
        expect_error(comm.is_ready(), ErrorKind::Aborted, "abort");
    }
}

fn check_split(comm: &Communicator) -> Result<()> {
    let rank = comm.rank();
    let child = comm.split_with((rank != 1).then_some(7), -(rank as i32), &config().name("child").blocking(false))?;
    assert_eq!(child.is_none(), rank == 1);
    let Some(child) = child else { return Ok(()) };
    let mut members = [0usize; 3];
    child.all_gather(&rank, &mut members)?;
    assert_eq!((members, members[child.rank()], child.name().as_str()), ([3, 2, 0], rank, "child"));
    child.close()
}

#[test]
fn a_split_orders_its_ranks_by_key_and_leaves_out_those_with_no_color() {
    threads(4, check_split);
}

#[test]
fn a_split_orders_ranks_of_shuffled_hosts() {
    processes(4, &[("COVEY_PRETEND_HOSTS", "0,1,1,0")], check_split);
}

#[test]
fn a_child_outlives_its_parent() {
    let children = threads(2, |comm| Ok(comm.split(Some(0), 0)?.unwrap()));
    let _watchdog = watchdog();
    let requests: Vec<_> = children.iter().map(|child| child.start().all_reduce(3, Op::Sum).unwrap()).collect();
    assert!(requests.into_iter().all(|request| request.wait().unwrap() == 6));
}

#[test]
fn a_rank_lives_on_a_small_stack() {
    let _watchdog = watchdog();
    let rank = thread::Builder::new().stack_size(128 << 10).spawn(|| {
        let comms = config().create_all(2)?;
        let request = comms[0].start().all_reduce(vec![1; 100_000], Op::Sum)?;
        comms[1].all_reduce(&mut vec![1; 100_000], Op::Sum)?;
        Result::<_>::Ok(request.wait()?)
    });
    assert!(rank.unwrap().join().unwrap().unwrap() == vec![2; 100_000]);
}

#[test]
fn without_a_gpu_host_memory_works_and_the_rest_says_why_not() {
    alone(&[("CUDA_VISIBLE_DEVICES", "")], || {
        expect_error(covey::Stream::new(0), ErrorKind::Unavailable, "GPU");
        config().init()?.barrier()
    });
}
