//! Safe code cannot vouch for memory of its own: the traits' methods have types that it cannot name.

use covey::{Element, Input, Op, Output, Reduction, Type};

#[derive(Clone, Copy)]
struct Other(u32);

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Mine(u32);

unsafe impl Element for Mine {
    type Value = u32;
    const TYPE: Type = Type::Uint32;
}
//~ E0200 impl Element for Other { type Value = u32; const TYPE: Type = Type::Uint32; }

fn is_operand(_: &impl Output, _: impl Reduction<'static, Mine>) {}

fn an_element_is_an_operand() {
    is_operand(&Mine(1), Op::Xor);
}
//~ E0046 impl Input for Other { type Element = u32; }
//~ E0046 impl Output for Other {}
//~ E0046 impl Reduction<'_, u32> for Other {}
//~ E0603 use covey::operand::Region;
//~ E0432 use covey::Region;
//~ E0603 use covey::op::Operator;
//~ E0432 use covey::Operator;
