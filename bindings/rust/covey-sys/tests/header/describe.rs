//! Turns the crate's tables into the names that they declare, and C statements that check what Rust made of each.

use std::collections::BTreeSet;
use std::fmt::Debug;

#[derive(Default)]
pub struct Tables {
    pub names: BTreeSet<String>,
    pub checks: String,
}

impl Tables {
    pub fn declare(&mut self, name: &str, condition: &str) {
        self.names.insert(name.into());
        self.check(name, condition);
    }

    pub fn check(&mut self, what: &str, condition: &str) {
        self.checks += &format!("    CHECK(\"{what}\", {condition})\n");
    }

    /// Checks each field of an initializer, as `Debug` prints it.
    pub fn check_fields(&mut self, name: &str, type_name: &str, value: &dyn Debug) {
        let text = format!("{value:#?}");
        let lines = Vec::from_iter(text.lines().map(|line| line.trim().trim_end_matches(',')));
        for (index, line) in lines.iter().enumerate() {
            let Some((field, value)) = line.split_once(": ") else { continue };
            let field = c_name(field);
            let (what, place) = (format!("{name}.{field}"), format!("(({type_name}){name}).{field}"));
            if value != "[" {
                self.check(&what, &format!("{place} == {}", value.replace("None", "0")));
                continue;
            }
            for (position, element) in lines[index + 1..].iter().take_while(|line| **line != "]").enumerate() {
                self.check(&what, &format!("{place}[{position}] == {element}"));
            }
        }
    }
}

pub fn c_name(name: &str) -> &str {
    name.trim_end_matches('_')
}

/// How C spells a Rust type.
pub fn c_type(spelling: &str) -> String {
    let rust = spelling.trim();
    if let Some(target) = rust.strip_prefix("*const") {
        return format!("const typeof({}) *", c_type(target));
    }
    if let Some(target) = rust.strip_prefix("*mut") {
        return format!("typeof({}) *", c_type(target));
    }
    if let Some((element, length)) = rust.strip_prefix('[').and_then(|array| array.split_once(';')) {
        return format!("{}[{length}", c_type(element));
    }
    if let Some(callback) = rust.strip_prefix("Option<") {
        let (start, rest) = callback.strip_suffix('>').unwrap().split_once('(').unwrap();
        assert_eq!(Vec::from_iter(start.split_whitespace()), ["unsafe", "extern", "\"C\"", "fn"]);
        let (parameters, result) = rest.split_once(')').unwrap();
        let types = Vec::from_iter(parameters.split(',').filter_map(|parameter| Some(parameter.split_once(':')?.1)));
        return format!("typeof({}) *", c_function(&types, result.trim().trim_start_matches("->")));
    }
    match rust {
        "" | "c_void" => "void",
        "c_char" => "char",
        "c_int" => "int",
        "u8" => "uint8_t",
        "i32" => "int32_t",
        "u32" => "uint32_t",
        "i64" => "int64_t",
        "u64" => "uint64_t",
        "usize" => "size_t",
        "f32" => "float",
        "f64" => "double",
        other => other,
    }
    .into()
}

pub fn c_function(parameters: &[&str], result: &str) -> String {
    let types = Vec::from_iter(parameters.iter().map(|parameter| c_type(parameter))).join(", ");
    format!("typeof({})({})", c_type(result), if types.is_empty() { "void" } else { &types })
}

macro_rules! constants {
    ($(const $name:ident: $type:ty = $value:expr;)*) => {
        pub fn constants(tables: &mut Tables) {
            $(tables.declare(stringify!($name), &format!("{} == {}", stringify!($name), <$type>::from($name)));)*
        }
    };
}

macro_rules! initializers {
    ($(const $name:ident: $type:ty = $value:expr;)*) => {
        pub fn initializers(tables: &mut Tables) {$(
            tables.names.insert(stringify!($name).into());
            tables.check_fields(stringify!($name), stringify!($type), &$value);
        )*}
    };
}

macro_rules! aliases {
    ($(type $name:ident = $type:ty;)*) => {
        pub fn aliases(tables: &mut Tables) {$(
            let (name, spelling) = (stringify!($name), describe::c_type(stringify!($type)));
            // An enum with no negative value is unsigned, and passed in the same way.
            let or_enum = if spelling == "int" { format!(" || SAME({name}, unsigned)") } else { String::new() };
            tables.declare(name, &format!("SAME({name}, {spelling}){or_enum}"));
            tables.check(name, &format!("sizeof({name}) == {}", size_of::<$type>()));
        )*}
    };
}

macro_rules! handles {
    ($(struct $name:ident;)*) => {
        pub fn handles(tables: &mut Tables) {
            $(tables.declare(stringify!($name), &format!("SAME({0}, struct {0})", stringify!($name)));)*
        }
    };
}

macro_rules! structs {
    ($(struct $name:ident { $($field:ident: $type:ty,)* })*) => {
        pub fn structs(tables: &mut Tables) {$(
            let (name, size, alignment) = (stringify!($name), size_of::<$name>(), align_of::<$name>());
            tables.declare(name, &format!("sizeof({name}) == {size} && _Alignof({name}) == {alignment}"));
            $(
                let (field, offset) = (describe::c_name(stringify!($field)), std::mem::offset_of!($name, $field));
                let (what, spelling) = (format!("{name}.{field}"), describe::c_type(stringify!($type)));
                tables.declare(&what, &format!("offsetof({name}, {field}) == {offset}"));
                tables.check(&what, &format!("SAME(typeof((({name} *)0)->{field}), {spelling})"));
            )*
        )*}
    };
}

macro_rules! functions {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        pub fn functions(tables: &mut Tables) {$(
            // Whichever features are on, the crate's item has the table's type.
            const _: unsafe extern "C" fn($($type),*) $(-> $result)? = $name;
            let (name, parameters) = (stringify!($name), [$(describe::c_name(stringify!($parameter))),*]);
            let signature = describe::c_function(&[$(stringify!($type)),*], stringify!($($result)?));
            tables.declare(name, &format!("SAME(typeof({name}), {signature})"));
            tables.names.insert(format!("{name}({})", <[&str]>::join(&parameters, ", ")));
        )*}
    };
}
