//! Nothing touches, moves or drops memory that a call, a group or a request is using.

use covey::{Buffer, Communicator, Op, PremulSumBy, Result};

fn an_input_is_not_the_output(comm: &Communicator, mut x: Vec<f32>, mut buffer: Buffer<f32>) -> Result<()> {
    let (input, output) = x.split_at_mut(4);
    comm.all_to_all(input, output)?;
    //~ E0502 comm.all_to_all(&x, &mut x)?;
    //~ E0502 comm.all_reduce(&mut x, PremulSumBy(&x[0]))?;
    let mut tail = buffer.split_off(4)?;
    comm.all_to_all(&buffer.slice(..)?, &mut tail.slice_mut(..)?)?;
    //~ E0502 comm.all_to_all(&buffer.slice(..)?, &mut buffer.slice_mut(..)?)?;
    //~ E0596 buffer.slice_mut(..)?.split_off(0)?;
    Ok(())
}

fn a_group_borrows_until_it_ends(comm: &Communicator, mut read: Vec<f32>, mut written: Vec<f32>) -> Result<()> {
    covey::group(|group| {
        group.on(comm).send(&read, 0, 0)?; //~ here
        group.on(comm).recv(&mut written, 0, 0)?; //~ here
        let _ = read[0];
        //~ E0502 let _ = written[0];
        //~ E0502 read.push(1.0);
        //~ E0499 group.on(comm).recv(&mut written, 0, 1)?;
        //~ E0502 group.on(comm).send(&written, 0, 1)?;
        //~ E0505|E0597 drop(read);
        //~ E0506 written = Vec::new();
        Ok(())
    })?;
    written.push(1.0);
    Ok(())
}

fn a_group_takes_temporaries_only_to_hold(comm: &Communicator, buffer: &mut Buffer<f32>) -> Result<()> {
    let mut escaped: &[f32] = &[];
    covey::group(|group| {
        let local = vec![1.0f32];
        group.on(comm).send(group.hold(local.clone()), 0, 0)?;
        //~ E0597 group.on(comm).send(&local, 0, 0)?;
        //~ E0716 group.on(comm).send(&local.clone(), 0, 0)?;
        //~ E0597 group.hold(&local[..]);
        //~ E0597 group.on(comm).all_reduce(group.hold(1.0), PremulSumBy(&local))?;
        //~ E0521|error escaped = group.hold(vec![1.0]);
        group.on(comm).recv(group.hold(buffer.slice_mut(..)?), 0, 0)?;
        //~ E0502 buffer.to_vec()?;
        Ok(())
    })
}

fn a_request_owns_its_buffer(comm: &Communicator, x: Vec<f32>, mut borrowed: Vec<f32>) -> Result<()> {
    let request = comm.start().all_reduce(x, Op::Sum)?;
    //~ E0382 let _ = x[0];
    //~ E0382 drop(x);
    let x = request.wait()?;
    //~ E0382 request.wait()?;
    comm.start().send(&*borrowed.clone().leak(), 0, 0)?;
    //~ E0597 comm.start().recv(&mut borrowed[..], 0, 0)?;
    //~ E0597 comm.start().send(&borrowed[..], 0, 0)?;
    //~ E0277|E0597|error comm.start().all_reduce(x.clone(), PremulSumBy(&borrowed))?;
    Ok(())
}

fn a_view_is_no_buffer_for_a_request(comm: &Communicator, mut buffer: Buffer<f32>) -> Result<()> {
    comm.start().recv(buffer.split_off(0)?, 0, 0)?;
    //~ E0597 comm.start().recv(buffer.slice_mut(..)?, 0, 0)?;
    Ok(())
}

fn start_lends_only_what_it_owns_and_only_to_the_group(comm: &Communicator, outside: Vec<f32>) -> Result<()> {
    let mut escaped: &[f32] = &outside;
    covey::start(vec![1.0f32], |group, owned| { //~ here
        //~ E0521|error escaped = owned; return Ok(());
        //~ E0373|E0597 group.on(comm).send(&outside, 0, 0)?;
        //~ E0716 group.on(comm).send(&owned.clone(), 0, 0)?;
        //~ E0521|error std::thread::spawn(move || owned.clear()); return Ok(());
        group.on(comm).recv(owned, 0, 0)?;
        //~ E0499 owned.clear();
        Ok(())
    })?;
    //~ E0597 covey::start(&outside, |_, _| Ok(()))?;
    Ok(())
}
