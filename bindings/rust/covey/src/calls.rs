//! The table of collectives and messages. It expands into methods that borrow their buffers, on [`Communicator`],
//! [`Call`] and [`Member`], and into methods that own them, on [`Start`].

use crate::call::Operation;
use crate::op::Operator;
use crate::operand::Region;
use crate::verb::{Operands, Verb};
use crate::{Call, Communicator, Element, Failed, Input, Member, Output, Reduction, Request, Result, Start, Type};

/// A row gives the buffers (`x` is in place or written), whether there is an `op`, the other parameters, and the verb.
macro_rules! table {
    ($expand:ident $context:tt) => {
        table! { @rows $expand $context
            /// Gives every rank the reduction of all ranks' `x`, in place.
            all_reduce(x, op)() => Verb::AllReduce;
            /// Gives every rank the reduction of all ranks' `input`, in an `output` of the same length.
            all_reduce_into(input, output, op)() => Verb::AllReduce;
            /// Gives the root the reduction of all ranks' `x`, in place. The others' `x` stays as it is.
            reduce(x, op)(root: usize) => Verb::Reduce { root };
            /// Gives the root the reduction of all ranks' `input`. The others' `output` is not used, and may be empty.
            reduce_into(input, output, op)(root: usize) => Verb::Reduce { root };
            /// Gives every rank the root's `x`, in place.
            broadcast(x)(root: usize) => Verb::Broadcast { root };
            /// Gives every rank the root's `input`. The others' `input` is not used, and may be empty.
            broadcast_into(input, output)(root: usize) => Verb::Broadcast { root };
            /// Joins all ranks' `input` in rank order, so `output` is as many times as long as there are ranks.
            all_gather(input, output)() => Verb::AllGather(None);
            /// As `all_gather`, where `x` is the output and this rank's share of it is the input.
            all_gather_in_place(x)() => Verb::AllGather(None);
            /// As `all_gather`, where each rank gives `counts[rank]` elements. All pass the same counts.
            all_gather_uneven(input, output)(counts: &[usize]) => Verb::AllGather(Some(counts));
            /// Reduces all ranks' `input`, and gives each rank its share, in rank order.
            reduce_scatter(input, output, op)() => Verb::ReduceScatter(None);
            /// As `reduce_scatter`, where `x` is the input and this rank's share of it is the output.
            reduce_scatter_in_place(x, op)() => Verb::ReduceScatter(None);
            /// As `reduce_scatter`, where each rank gets `counts[rank]` elements. All pass the same counts.
            reduce_scatter_uneven(input, output, op)(counts: &[usize]) => Verb::ReduceScatter(Some(counts));
            /// Sends each rank its share of `input`, and joins what arrives in rank order.
            all_to_all(input, output)() => Verb::AllToAll(None);
            /// As `all_to_all`, where `x` is both.
            all_to_all_in_place(x)() => Verb::AllToAll(None);
            /// As `all_to_all`, with a count for each peer. [`Communicator::exchange_counts`] gives one set of counts
            /// from the other.
            all_to_all_uneven(input, output)(send_counts: &[usize], recv_counts: &[usize])
                => Verb::AllToAll(Some([send_counts, recv_counts]));
            /// As `all_gather`, but for the root alone. The others' `output` is not used, and may be empty.
            gather(input, output)(root: usize) => Verb::Gather { root, counts: None };
            /// As `gather`, where each rank gives `counts[rank]` elements. All pass the same counts.
            gather_uneven(input, output)(counts: &[usize], root: usize) => Verb::Gather { root, counts: Some(counts) };
            /// Gives each rank its share of the root's `input`. The others' `input` is not used, and may be empty.
            scatter(input, output)(root: usize) => Verb::Scatter { root, counts: None };
            /// As `scatter`, where each rank gets `counts[rank]` elements. All pass the same counts.
            scatter_uneven(input, output)(counts: &[usize], root: usize) => Verb::Scatter { root, counts: Some(counts) };
            /// Waits for all ranks' threads, or with the option `stream`, makes that wait for all ranks' streams.
            barrier()() => Verb::Barrier;
            /// Sends a message. One of up to 64 KiB in host memory does not wait for its receive.
            send(input)(peer: usize, tag: i64) => Verb::Send { peer, tag };
            /// Fills `x` with the oldest message from `peer` that has this tag. Their sizes in bytes must be equal.
            recv(x)(peer: usize, tag: i64) => Verb::Recv { peer, tag };
        }
    };
    (@rows $expand:ident $context:tt $($(#[$doc:meta])+ $name:ident $buffers:tt $parameters:tt => $verb:expr;)+) => {
        $($expand! { $context [$(#[$doc])+] $name $buffers $parameters $verb })+
    };
}

#[inline(always)]
fn in_place(x: Region<'_>) -> Operands<'_> {
    Operands { input: Region::default(), output: x, in_place: true }
}

#[inline(always)]
fn apart<'a>(input: Region<'a>, output: Region<'a>) -> Operands<'a> {
    Operands { input, output, in_place: false }
}

/// The context is the buffers' lifetime, and that again if each method declares it.
macro_rules! borrowing {
    ([$a:lifetime $($own:lifetime)?] [$($doc:tt)+] $name:ident (x, op) ($($key:ident: $kind:ty),*) $verb:expr) => {
        $($doc)+
        #[inline]
        pub fn $name<$($own,)? T: Element>(
            &self,
            x: &$a mut (impl Output<Element = T> + ?Sized),
            op: impl Reduction<$a, T>,
            $($key: $kind),*
        ) -> Result<()> {
            let (name, operands) = (stringify!($name), in_place(x.region_mut()));
            op.apply(|operator| self.run(Operation { name, verb: $verb, operands, operator }))
        }
    };
    ([$a:lifetime $($own:lifetime)?] [$($doc:tt)+] $name:ident (input, output, op) ($($key:ident: $kind:ty),*) $verb:expr) => {
        $($doc)+
        #[inline]
        pub fn $name<$($own,)? T: Element, U: Element>(
            &self,
            input: &$a (impl Input<Element = T> + ?Sized),
            output: &$a mut (impl Output<Element = U> + ?Sized),
            op: impl Reduction<$a, T, U>,
            $($key: $kind),*
        ) -> Result<()> {
            let (name, operands) = (stringify!($name), apart(input.region(), output.region_mut()));
            op.apply(|operator| self.run(Operation { name, verb: $verb, operands, operator }))
        }
    };
    ([$a:lifetime $($own:lifetime)?] [$($doc:tt)+] $name:ident (x) ($($key:ident: $kind:ty),*) $verb:expr) => {
        $($doc)+
        #[inline]
        pub fn $name<$($own,)? T: Element>(
            &self,
            x: &$a mut (impl Output<Element = T> + ?Sized),
            $($key: $kind),*
        ) -> Result<()> {
            self.run(moving(stringify!($name), $verb, in_place(x.region_mut()), T::TYPE))
        }
    };
    ([$a:lifetime $($own:lifetime)?] [$($doc:tt)+] $name:ident (input, output) ($($key:ident: $kind:ty),*) $verb:expr) => {
        $($doc)+
        #[inline]
        pub fn $name<$($own,)? T: Element>(
            &self,
            input: &$a (impl Input<Element = T> + ?Sized),
            output: &$a mut (impl Output<Element = T> + ?Sized),
            $($key: $kind),*
        ) -> Result<()> {
            self.run(moving(stringify!($name), $verb, apart(input.region(), output.region_mut()), T::TYPE))
        }
    };
    ([$a:lifetime $($own:lifetime)?] [$($doc:tt)+] $name:ident (input) ($($key:ident: $kind:ty),*) $verb:expr) => {
        $($doc)+
        #[inline]
        pub fn $name<$($own,)? T: Element>(
            &self,
            input: &$a (impl Input<Element = T> + ?Sized),
            $($key: $kind),*
        ) -> Result<()> {
            self.run(moving(stringify!($name), $verb, apart(input.region(), Region::default()), T::TYPE))
        }
    };
    ($context:tt [$($doc:tt)+] $name:ident () () $verb:expr) => {
        $($doc)+
        #[inline]
        pub fn $name(&self) -> Result<()> {
            self.run(moving(stringify!($name), $verb, apart(Region::default(), Region::default()), Type::Uint8))
        }
    };
}

#[inline(always)]
fn moving<'o, 'a>(name: &'static str, verb: Verb<'o>, operands: Operands<'a>, element: Type) -> Operation<'o, 'a> {
    Operation { name, verb, operands, operator: Operator::none(element) }
}

/// The request of a call that owns `D`, or `D` again with the reason why there is none.
type Started<D> = Result<Request<D>, Failed<D>>;

/// Each is a group of one call. They take `self`, since a borrowed one would last across an `await` in the same
/// statement, and that future would not be `Send`.
macro_rules! owning {
    ([] [$($doc:tt)+] $name:ident (x, op) ($($key:ident: $kind:ty),*) $verb:expr) => {
        $($doc)+
        pub fn $name<X: Output + Send + 'static>(
            self,
            x: X,
            op: impl for<'a> Reduction<'a, X::Element>,
            $($key: $kind),*
        ) -> Started<X> {
            self.run(x, |member, x| member.$name(x, op, $($key),*))
        }
    };
    ([] [$($doc:tt)+] $name:ident (input, output, op) ($($key:ident: $kind:ty),*) $verb:expr) => {
        $($doc)+
        pub fn $name<I: Input + Send + 'static, O: Output + Send + 'static>(
            self,
            input: I,
            output: O,
            op: impl for<'a> Reduction<'a, I::Element, O::Element>,
            $($key: $kind),*
        ) -> Started<(I, O)> {
            self.run((input, output), |member, (input, output)| member.$name(input, output, op, $($key),*))
        }
    };
    ([] [$($doc:tt)+] $name:ident (x) ($($key:ident: $kind:ty),*) $verb:expr) => {
        $($doc)+
        pub fn $name<X: Output + Send + 'static>(self, x: X, $($key: $kind),*) -> Started<X> {
            self.run(x, |member, x| member.$name(x, $($key),*))
        }
    };
    ([] [$($doc:tt)+] $name:ident (input, output) ($($key:ident: $kind:ty),*) $verb:expr) => {
        $($doc)+
        pub fn $name<I: Input + Send + 'static, O: Output<Element = I::Element> + Send + 'static>(
            self,
            input: I,
            output: O,
            $($key: $kind),*
        ) -> Started<(I, O)> {
            self.run((input, output), |member, (input, output)| member.$name(input, output, $($key),*))
        }
    };
    ([] [$($doc:tt)+] $name:ident (input) ($($key:ident: $kind:ty),*) $verb:expr) => {
        $($doc)+
        pub fn $name<I: Input + Send + 'static>(self, input: I, $($key: $kind),*) -> Started<I> {
            self.run(input, |member, input| member.$name(input, $($key),*))
        }
    };
    ([] [$($doc:tt)+] $name:ident () () $verb:expr) => {
        $($doc)+
        pub fn $name(self) -> Started<()> {
            self.run((), |member, ()| member.$name())
        }
    };
}

/// # Collectives and messages
/// Lengths count elements. A buffer of the wrong length is refused before anything is sent.
impl Communicator {
    table!(borrowing ['a 'a]);
}

impl Call<'_> {
    table!(borrowing ['a 'a]);
}

impl<'a> Member<'_, 'a> {
    table!(borrowing ['a]);
}

impl Start<'_> {
    table!(owning []);
}
