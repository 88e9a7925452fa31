//! The Rust rank of test_rust_mixed_job.py, which describes its files.

#![forbid(unsafe_code)]

use std::error::Error;
use std::{env, fs};

use covey::{Buffer, Communicator, Element, Op, Signal, Stream, bf16, f16};

const TAG: i64 = 7;

struct Step<'a> {
    comm: &'a Communicator,
    stream: Option<&'a Stream>,
    number: usize,
    call: &'a str,
    op: Op,
    output_count: usize,
}

impl Step<'_> {
    fn call<T: Element>(&self, input: &Buffer<T>, output: &mut Buffer<T>) -> covey::Result<()> {
        let (comm, rank, size) = (self.comm, self.comm.rank(), self.comm.size());
        match self.call {
            "all_reduce" => comm.all_reduce_into(input, output, self.op),
            "reduce_scatter" => comm.reduce_scatter(input, output, self.op),
            "all_gather" => comm.all_gather(input, output),
            "all_to_all" => comm.all_to_all(input, output),
            "broadcast" => comm.broadcast_into(input, output, size - 1),
            "put" => {
                let window = comm.window(self.stream, output.len())?;
                window.put_signal(input, (rank + 1) % size, 0, Signal::add(0, 1))?;
                window.wait(0, 1)?;
                window.get(output, rank, 0)?;
                Ok(window.free()?)
            }
            _ => covey::group(|group| {
                group.on(comm).send(input, (rank + 1) % size, TAG)?;
                group.on(comm).recv(output, (rank + size - 1) % size, TAG)
            }),
        }
    }

    fn take<T: Element, const BYTES: usize>(
        &self,
        decode: fn([u8; BYTES]) -> T,
        encode: fn(T) -> [u8; BYTES],
    ) -> Result<(), Box<dyn Error>> {
        let file = |kind| format!("{kind}-{}-{}", self.number, self.comm.rank());
        let data = Vec::from_iter(fs::read(file("input"))?.as_chunks().0.iter().copied().map(decode));
        let input = Buffer::from_slice(self.stream, &data)?;
        let mut output = Buffer::zeros(self.stream, self.output_count)?;
        self.call(&input, &mut output)?;
        Ok(fs::write(file("output"), Vec::from_iter(output.to_vec()?.into_iter().flat_map(encode)))?)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let stream = match env::args().nth(1) {
        Some(device) => Some(Stream::new(device.parse()?)?),
        None => None,
    };
    let comm = Communicator::init()?;
    for (number, line) in fs::read_to_string("plan")?.lines().enumerate() {
        let [call, kind, op, _, output_count] = Vec::from_iter(line.split(' '))[..] else {
            return Err(format!("this is no step: {line}").into());
        };
        let op = match op {
            "sum" => Op::Sum,
            "avg" => Op::Avg,
            "max" => Op::Max,
            _ => return Err(format!("this step has an unknown op: {line}").into()),
        };
        let step = Step { comm: &comm, stream: stream.as_ref(), number, call, op, output_count: output_count.parse()? };
        match kind {
            "bfloat16" => step.take(bf16::from_ne_bytes, bf16::to_ne_bytes),
            "float16" => step.take(f16::from_ne_bytes, f16::to_ne_bytes),
            "float32" => step.take(f32::from_ne_bytes, f32::to_ne_bytes),
            "float64" => step.take(f64::from_ne_bytes, f64::to_ne_bytes),
            "int8" => step.take(i8::from_ne_bytes, i8::to_ne_bytes),
            "uint64" => step.take(u64::from_ne_bytes, u64::to_ne_bytes),
            _ => Err(format!("this step has an unknown type: {line}").into()),
        }?;
    }
    Ok(comm.close()?)
}
