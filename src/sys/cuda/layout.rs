//! Checks at kernel compile time that a Rust struct and a CUDA struct have the same layout.

/// A `repr(C)` struct that the kernels declare too, with the same name and field names.
pub(crate) trait CudaStruct {
    /// CUDA C++ that fails to compile unless the size of the struct, and the offset and size of each
    /// field, are those in Rust.
    fn generate_layout_assertions() -> String;
}

/// The assertions for one struct. Each of `fields` is a name, an offset and a size.
pub(crate) fn format_assertions(
    name: &str,
    size: usize,
    fields: &[(&str, usize, usize)],
) -> String {
    // NVRTC has no `offsetof`, but has the intrinsic with which it is defined.
    let field_conditions = fields.iter().map(|(field, offset, size)| {
        format!(
            "__INTADDR__(&(({name}*)0)->{field}) == {offset} && sizeof({name}::{field}) == {size}"
        )
    });
    std::iter::once(format!("sizeof({name}) == {size}"))
        .chain(field_conditions)
        .map(|condition| format!("static_assert({condition}, \"Rust has {condition}\");\n"))
        .collect()
}

/// Declares a `repr(C)` struct, and implements [`CudaStruct`] for it.
macro_rules! cuda_struct {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$attribute])*
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type,)*
        }

        impl $crate::sys::cuda::layout::CudaStruct for $name {
            fn generate_layout_assertions() -> String {
                $crate::sys::cuda::layout::format_assertions(
                    stringify!($name),
                    size_of::<Self>(),
                    &[$((stringify!($field), std::mem::offset_of!(Self, $field), size_of::<$type>()),)*],
                )
            }
        }
    };
}
pub(crate) use cuda_struct;
