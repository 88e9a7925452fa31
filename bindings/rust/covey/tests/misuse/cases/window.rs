use covey::{Buffer, Communicator, Host, Result, Window};

pub fn a_part_is_no_slice(window: &Window<f32>) -> Result<()> {
    let _copy: Vec<f32> = window.local().to_vec()?;
    //~ E0308 let _local: &[f32] = &window.local();
    //~ E0608 let _element = window.peer(0)?[0];
    Ok(())
}

pub fn a_call_has_the_windows_type(window: &Window<f32>) -> Result<()> {
    window.put(&[1f32], 0, 0)?;
    //~ E0271 window.put(&[1f64], 0, 0)?;
    //~ E0271 window.get(&mut [1u32], 0, 0)?;
    //~ E0308 window.get(&[1f32], 0, 0)?;
    Ok(())
}

pub fn only_wide_numbers_are_added_atomically(wide: &Window<u32>, _narrow: &Window<u16>) -> Result<()> {
    //~ E0599 _narrow.atomic_add(&1, 0, 0)?;
    wide.atomic_add(&1, 0, 0)
}

pub fn a_window_takes_its_memory_over(comm: &Communicator, _borrowed: &mut [u8]) -> Result<()> {
    let elements = vec![0u8; 8];
    comm.register_window(Buffer::from(elements))?;
    //~ E0382 let _first = elements[0];
    //~ E0308 comm.register_window(_borrowed)?;
    //~ E0308 comm.register(_borrowed)?;
    Ok(())
}

pub fn a_freed_window_is_gone(comm: &Communicator) -> Result<()> {
    let window = comm.window::<u8>(Host, 1)?;
    window.free()?;
    //~ E0382 window.flush()?;
    Ok(())
}
