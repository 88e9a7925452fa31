//! Buffers hold plain numbers, of one type in a call.

use std::sync::Arc;

use covey::{Bool, Buffer, Communicator, Host, Op, PremulSum, PremulSumBy, Result};

fn types_must_agree(comm: &Communicator, buffer: &mut Buffer<f32>) -> Result<()> {
    comm.all_gather(&[1f32], &mut [0f32])?;
    //~ E0271 comm.all_gather(&[1f32], &mut [0i32])?;
    comm.all_reduce_into(&[1f32], buffer, Op::Sum)?;
    //~ E0277|E0271 comm.all_reduce_into(&[1f64], buffer, Op::Sum)?;
    comm.start().all_to_all(vec![1u8], vec![0u8])?;
    //~ E0271 comm.start().all_to_all(vec![1u8], vec![0i8])?;
    comm.all_reduce(buffer, PremulSum(2f32))?;
    //~ E0277|E0271 comm.all_reduce(buffer, PremulSum(2f64))?;
    comm.all_reduce(buffer, PremulSumBy(&[2f32]))?;
    //~ E0277|E0271 comm.all_reduce(buffer, PremulSumBy(&[2i32]))?;
    buffer.copy_from(&[1f32])?;
    //~ E0271 buffer.copy_from(&[1u32])?;
    Ok(())
}

fn a_peer_could_send_bits_that_these_types_forbid(comm: &Communicator) -> Result<()> {
    comm.recv(&mut [Bool::from(true)], 0, 0)?;
    //~ E0277 comm.recv(&mut [true], 0, 0)?;
    //~ E0277 comm.recv(&mut ['a'], 0, 0)?;
    //~ E0277 comm.recv(&mut [&1], 0, 0)?;
    //~ E0277 comm.recv(&mut vec![String::new()], 0, 0)?;
    Buffer::<Bool>::zeros(Host, 1)?;
    //~ E0599|E0277 Buffer::<bool>::zeros(Host, 1)?;
    Ok(())
}

fn shared_memory_is_not_written(comm: &Communicator, mut shared: Arc<[u8]>, buffer: &mut Buffer<u8>) -> Result<()> {
    comm.send(&shared, 0, 0)?;
    //~ E0277 comm.recv(&mut shared, 0, 0)?;
    comm.start().send(&[1u8][..], 0, 0)?;
    //~ E0277 comm.start().recv(&[1u8][..], 0, 0)?;
    comm.recv(&mut buffer.slice_mut(..)?, 0, 0)?;
    //~ E0277 comm.recv(&mut buffer.slice(..)?, 0, 0)?;
    Ok(())
}

fn a_buffer_is_never_a_slice(buffer: &mut Buffer<u8>) -> Result<()> {
    let _: &[u8] = &buffer.to_vec()?;
    //~ E0308 let _: &[u8] = buffer;
    //~ E0308 let _: &mut [u8] = &mut buffer.slice_mut(..)?;
    //~ E0277 let _ = AsRef::<[u8]>::as_ref(buffer);
    let _ = buffer.to_vec()?[0];
    //~ E0608 let _ = buffer[0];
    Ok(())
}
