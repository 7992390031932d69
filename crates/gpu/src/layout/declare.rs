//! Structs that are also written out in C++.

use std::sync::atomic::{AtomicU32, AtomicU64};

use super::{DevComm, Errand, Launch, Norm, TransferList};

/// A type that C++ has too.
pub trait CType {
    /// A member `name` of this type.
    fn declare(name: &str) -> String;
}

macro_rules! c_types {
    ($($rust:ty => $c:literal),*) => {$(
        impl CType for $rust {
            fn declare(name: &str) -> String {
                format!("{} {name}", $c)
            }
        }
    )*};
}
c_types!(u16 => "u16", u32 => "u32", AtomicU32 => "u32", u64 => "u64", AtomicU64 => "u64", f32 => "float");
c_types!(Launch => "Launch", TransferList => "TransferList", Errand => "Errand", Norm => "Norm");
c_types!(DevComm => "ncclDevComm");

impl<T: CType, const N: usize> CType for [T; N] {
    fn declare(name: &str) -> String {
        T::declare(&format!("{name}[{N}]"))
    }
}

/// Defines structs, and a `declare_structs` that writes them in C++. `CType` and `fmt::Write` must be in scope.
#[macro_export]
macro_rules! shared_structs {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {
        $($(#[$meta])* #[repr(C)] pub struct $name { $($(#[$doc])* pub $field: $type,)* })*

        pub(super) fn declare_structs(out: &mut String) {$(
            let (name, size) = (stringify!($name), size_of::<$name>());
            let fields = [$(<$type>::declare(stringify!($field))),*].join(";\n  ");
            let _ = writeln!(out, "struct {name} {{\n  {fields};\n}};\nstatic_assert(sizeof({name}) == {size}, \"\");");
        )*}
    };
}
pub(super) use shared_structs;
