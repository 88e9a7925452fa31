//! The core's collectives and messages, and the lengths that their buffers must have.

use std::ffi::{c_int, c_void};
use std::mem;

use covey_sys as sys;

use crate::Result;
use crate::error::refuse;
use crate::handle::Handle;
use crate::op::Operator;
use crate::operand::Region;

/// Each rank's count of elements, or `None` if they are equal.
pub(crate) type Counts<'c> = Option<&'c [usize]>;

#[derive(Clone, Copy)]
pub(crate) enum Verb<'c> {
    AllReduce,
    Reduce { root: usize },
    Broadcast { root: usize },
    AllGather(Counts<'c>),
    ReduceScatter(Counts<'c>),
    AllToAll(Option<[&'c [usize]; 2]>),
    Gather { root: usize, counts: Counts<'c> },
    Scatter { root: usize, counts: Counts<'c> },
    Barrier,
    Send { peer: usize, tag: i64 },
    Recv { peer: usize, tag: i64 },
}

/// A call's buffers. In place there is only an output, which is read too.
pub(crate) struct Operands<'a> {
    pub(crate) input: Region<'a>,
    pub(crate) output: Region<'a>,
    pub(crate) in_place: bool,
}

/// The arguments that the lengths have been checked for.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    input: *const c_void,
    output: *mut c_void,
    count: u64,
    /// The root or the peer.
    other: c_int,
}

/// It takes lengths and not regions, so that a call's operands never need an address.
#[derive(Clone, Copy)]
struct Ruler<'r> {
    name: &'r str,
    handle: &'r Handle,
}

impl Ruler<'_> {
    #[inline]
    fn expect(self, role: &str, given: usize, count: usize, why: &str) -> Result<()> {
        if given != count {
            refuse!(Argument, "{}: the {role} has {given} elements; pass {count}, {why}", self.name);
        }
        Ok(())
    }

    /// One rank's share of a buffer that they divide equally.
    #[inline]
    fn share(self, role: &str, count: usize) -> Result<usize> {
        let (name, size) = (self.name, self.handle.size);
        if !count.is_multiple_of(size) {
            refuse!(
                Argument,
                "{name}: the {role} has {count} elements; pass a multiple of the {size} ranks, or counts"
            );
        }
        Ok(count / size)
    }

    /// The sum of `counts`.
    #[inline]
    fn total(self, counts: &[usize]) -> Result<usize> {
        let (name, size) = (self.name, self.handle.size);
        if counts.len() != size {
            refuse!(Argument, "{name}: there are {} counts; pass one for each of the {size} ranks", counts.len());
        }
        match counts.iter().try_fold(0, |total: usize, &count| total.checked_add(count)) {
            Some(total) => Ok(total),
            None => {
                refuse!(Argument, "{name}: the counts add up to more than any buffer holds; pass counts of elements")
            }
        }
    }

    /// Checks this rank's piece, and the whole if this rank has it. Each comes with its role.
    #[inline(always)]
    fn pieces(self, piece: (&str, usize), whole: Option<(&str, usize)>, counts: Counts<'_>) -> Result<()> {
        let (total, why) = match counts {
            None => (piece.1.saturating_mul(self.handle.size), "one piece for each rank"),
            Some(counts) => {
                let total = self.total(counts)?;
                self.expect(piece.0, piece.1, counts[self.handle.rank], "this rank's count")?;
                (total, "the sum of the counts")
            }
        };
        whole.map_or(Ok(()), |(role, given)| self.expect(role, given, total, why))
    }
}

impl Verb<'_> {
    /// Checks the lengths, and drops the buffers that this rank does not use.
    #[inline(always)]
    pub(crate) fn measure(self, name: &str, handle: &Handle, operands: &mut Operands<'_>) -> Result<Shape> {
        let (other, is_root) = match self {
            Self::Reduce { root }
            | Self::Broadcast { root }
            | Self::Gather { root, .. }
            | Self::Scatter { root, .. } => (handle.peer(name, "root", root)?, root == handle.rank),
            Self::Send { peer, .. } | Self::Recv { peer, .. } => (handle.peer(name, "peer", peer)?, false),
            _ => (0, true),
        };
        let (ruler, Operands { input, output, in_place }) = (Ruler { name, handle }, operands);
        if *in_place {
            return self.measure_in_place(ruler, output, other);
        }
        match self {
            Self::Reduce { .. } | Self::Gather { .. } if !is_root => drop(mem::take(output)),
            Self::Broadcast { .. } | Self::Scatter { .. } if !is_root => drop(mem::take(input)),
            _ => {}
        }
        let (source, target) = (("input", input.count), ("output", output.count));
        let count = match self {
            Self::AllReduce | Self::Reduce { .. } | Self::Broadcast { .. } if is_root => {
                ruler.expect("output", output.count, input.count, "as the input has").map(|()| input.count)
            }
            Self::AllReduce | Self::Reduce { .. } | Self::Send { .. } | Self::Barrier => Ok(input.count),
            Self::Broadcast { .. } | Self::Recv { .. } => Ok(output.count),
            Self::AllGather(counts) | Self::Gather { counts, .. } => {
                ruler.pieces(source, is_root.then_some(target), counts).map(|()| input.count)
            }
            Self::ReduceScatter(counts) | Self::Scatter { counts, .. } => {
                ruler.pieces(target, is_root.then_some(source), counts).map(|()| output.count)
            }
            Self::AllToAll(None) => {
                ruler.expect("output", output.count, input.count, "as the input has")?;
                ruler.share("input", input.count)
            }
            Self::AllToAll(Some([sent, received])) => {
                ruler.expect("input", input.count, ruler.total(sent)?, "the sum of send_counts")?;
                ruler.expect("output", output.count, ruler.total(received)?, "the sum of recv_counts").map(|()| 0)
            }
        }?;
        Ok(Shape { input: input.address, output: output.address, count: count as u64, other })
    }

    /// The lengths of a reduction's input and output on this rank, once they are measured.
    pub(crate) fn reduced_lengths(self, handle: &Handle, operands: &Operands<'_>) -> [usize; 2] {
        let output = operands.output.count;
        match self {
            _ if !operands.in_place => [operands.input.count, output],
            Self::ReduceScatter(_) => [output, output / handle.size],
            _ => [output, output],
        }
    }

    #[inline(always)]
    fn measure_in_place(self, ruler: Ruler<'_>, buffer: &Region<'_>, other: c_int) -> Result<Shape> {
        let whole = buffer.address;
        let mine = |count: usize| whole.wrapping_byte_add(ruler.handle.rank * count * buffer.element_bytes);
        let count = match self {
            Self::AllGather(_) | Self::ReduceScatter(_) | Self::AllToAll(_) => ruler.share("buffer", buffer.count)?,
            _ => buffer.count,
        };
        let (input, output) = match self {
            Self::AllGather(_) => (mine(count), whole),
            Self::ReduceScatter(_) => (whole, mine(count)),
            _ => (whole, whole),
        };
        Ok(Shape { input, output, count: count as u64, other })
    }

    /// # Safety
    /// `comm` is claimed, `shape` is what `measure` gave, and the buffers last until the work is done.
    #[inline(always)]
    pub(crate) unsafe fn issue(
        self,
        comm: *mut sys::covey_comm,
        Shape { input, output, count, other }: Shape,
        operator: &Operator<'_, '_>,
        options: &sys::covey_options,
    ) -> sys::covey_status {
        let (element, op) = (operator.element.raw(), operator.code);
        let raw = |counts: &[usize]| counts.as_ptr().cast::<u64>();
        // SAFETY: as the caller promises.
        unsafe {
            match self {
                Self::AllReduce => sys::covey_all_reduce(comm, input, output, count, element, op, options),
                Self::Reduce { .. } => sys::covey_reduce(comm, input, output, count, element, op, other, options),
                Self::Broadcast { .. } => sys::covey_broadcast(comm, input, output, count, element, other, options),
                Self::AllGather(None) => sys::covey_all_gather(comm, input, output, count, element, options),
                Self::AllGather(Some(counts)) => {
                    sys::covey_all_gather_uneven(comm, input, output, raw(counts), element, options)
                }
                Self::ReduceScatter(None) => {
                    sys::covey_reduce_scatter(comm, input, output, count, element, op, options)
                }
                Self::ReduceScatter(Some(counts)) => {
                    sys::covey_reduce_scatter_uneven(comm, input, output, raw(counts), element, op, options)
                }
                Self::AllToAll(None) => sys::covey_all_to_all(comm, input, output, count, element, options),
                Self::AllToAll(Some([sent, received])) => {
                    sys::covey_all_to_all_uneven(comm, input, raw(sent), output, raw(received), element, options)
                }
                Self::Gather { counts: None, .. } => {
                    sys::covey_gather(comm, input, output, count, element, other, options)
                }
                Self::Gather { counts: Some(counts), .. } => {
                    sys::covey_gather_uneven(comm, input, output, raw(counts), element, other, options)
                }
                Self::Scatter { counts: None, .. } => {
                    sys::covey_scatter(comm, input, output, count, element, other, options)
                }
                Self::Scatter { counts: Some(counts), .. } => {
                    sys::covey_scatter_uneven(comm, input, output, raw(counts), element, other, options)
                }
                Self::Barrier => sys::covey_barrier(comm, options),
                Self::Send { tag, .. } => sys::covey_send(comm, input, count, element, other, tag, options),
                Self::Recv { tag, .. } => sys::covey_recv(comm, output, count, element, other, tag, options),
            }
        }
    }
}
