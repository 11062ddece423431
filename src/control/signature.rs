//! What ranks compare before they use each other's bytes.
//!
//! A signature is a list of fields. Every call sends only their digest. After digests have differed,
//! the fields are written out and exchanged, to tell the user which one differs.

use std::fmt::{self, Write};

use xxhash_rust::xxh3::xxh3_128;

use crate::error::{Error, get_ordering_advice};
use crate::plan::call::{Argument, Call, Direction, OpType};
use crate::tensor::{Device, Shape, describe_tensor};

/// The most fields that an error lists if the peer's description is not available.
const MAX_LISTED_FIELDS: usize = 12;

/// The operation name of any group of sends and receives.
pub(crate) const GROUP_OPERATION_NAME: &str = "send or recv";

#[derive(Debug)]
enum Value<'a> {
    Text(&'a str),
    Count(u64),
    Counts(&'a [usize]),
    Real(f64),
    Shape(&'a Shape),
}

impl Value<'_> {
    #[inline]
    fn serialize(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Text(text) => {
                bytes.extend_from_slice(text.as_bytes());
                // UTF-8 never has this byte.
                bytes.push(0xFF);
            }
            Self::Count(count) => bytes.extend(count.to_le_bytes()),
            Self::Counts(counts) => serialize_counts(counts, bytes),
            Self::Real(real) => bytes.extend(real.to_le_bytes()),
            Self::Shape(shape) => serialize_counts(shape.dims(), bytes),
        }
    }
}

fn serialize_counts(counts: &[usize], bytes: &mut Vec<u8>) {
    bytes.extend(counts.len().to_le_bytes());
    for count in counts {
        bytes.extend(count.to_le_bytes());
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text("") => write!(f, "none"),
            Self::Text(text) => write!(f, "{}", text.escape_debug()),
            Self::Count(count) => write!(f, "{count}"),
            Self::Counts(counts) => write!(f, "{counts:?}"),
            Self::Real(real) => write!(f, "{real:?}"),
            Self::Shape(shape) => write!(f, "{shape}"),
        }
    }
}

#[derive(Debug)]
struct TensorList<'a> {
    /// In a group, the ranks that send and receive the tensors.
    source_and_destination: Option<(usize, usize)>,
    arguments: &'a [Argument],
}

#[derive(Debug, Default)]
pub(crate) struct Signature<'a> {
    fields: Vec<(&'a str, Value<'a>)>,
    tensor_lists: Vec<TensorList<'a>>,
    collective_index: u64,
}

/// Whether `digest` is that of a call which follows `collective_index` collectives.
pub(super) fn has_collective_index(digest: u128, collective_index: u64) -> bool {
    digest as u32 == collective_index as u32
}

/// Whether `digest` is that of a group, and so is for one peer only.
pub(super) fn is_pairwise(digest: u128) -> bool {
    digest >> 127 == 1
}

impl<'a> Signature<'a> {
    /// The signature of a set-up step. `settings` are the names and values that must agree.
    pub fn of_settings(operation_name: &'a str, settings: &'a [(String, String)]) -> Self {
        let mut fields = vec![("the operation", Value::Text(operation_name))];
        fields.extend(
            settings
                .iter()
                .map(|(name, value)| (&**name, Value::Text(value))),
        );
        Self {
            fields,
            ..Self::default()
        }
    }

    pub fn of_tensors(arguments: &'a [Argument]) -> Self {
        Self {
            tensor_lists: vec![TensorList {
                source_and_destination: None,
                arguments,
            }],
            ..Self::default()
        }
    }

    /// What `rank` and `peer` must agree on in `call`. Only a group's signature depends on them.
    pub fn of_call(call: &'a Call, rank: usize, peer: usize) -> Self {
        use Value::{Count, Counts, Real, Text};
        let mut fields = Vec::with_capacity(10);
        fields.extend([
            (
                "the operation",
                Text(if call.is_collective() {
                    call.name()
                } else {
                    GROUP_OPERATION_NAME
                }),
            ),
            (
                "the device",
                Text(if call.device == Device::Cpu {
                    "cpu"
                } else {
                    "cuda"
                }),
            ),
        ]);
        let mut tensor_lists = vec![TensorList {
            source_and_destination: None,
            arguments: &call.arguments,
        }];
        match &call.op_type {
            OpType::Barrier | OpType::ConnectGpu | OpType::Measure => {}
            OpType::AllReduce(reduce) | OpType::ReduceScatter { reduce, .. } => fields.extend([
                ("the tag", Text(&reduce.tag)),
                ("op", Text(reduce.op_name())),
                ("scale", Real(reduce.scale)),
                ("accumulate", Text(reduce.accumulate.into())),
            ]),
            OpType::CountRows { .. } => {
                let row = &call.arguments[0];
                fields.push(("the length of a row", Count(row.view.len as u64)));
                fields.push(("the shape of a row", Value::Shape(&row.shape)));
            }
            OpType::AllGather { row_counts, .. } => {
                fields.push(("the ranks' rows", Counts(row_counts)))
            }
            OpType::Broadcast { root } => fields.push(("the root", Count(*root as u64))),
            OpType::Group(_) => {
                let directions = [
                    ((rank, peer), Direction::To(peer)),
                    ((peer, rank), Direction::From(peer)),
                ];
                tensor_lists = Vec::from(directions.map(|(ranks, direction)| TensorList {
                    source_and_destination: Some(ranks),
                    arguments: call.select_arguments(direction),
                }));
                tensor_lists.sort_by_key(|list| list.source_and_destination);
            }
        }
        fields.push((
            "the number of earlier collectives",
            Count(call.collective_index),
        ));
        if call.is_collective()
            && call
                .arguments
                .iter()
                .any(|argument| argument.format.is_stochastic())
        {
            fields.push(("rounding_counter", Count(call.seed)));
        }
        Self {
            fields,
            tensor_lists,
            collective_index: call.collective_index,
        }
    }

    /// One bit for [`is_pairwise`], 95 bits of hash, and the low 32 bits of the collective index.
    pub fn digest(&self) -> u128 {
        let tensor_count: usize = self
            .tensor_lists
            .iter()
            .map(|list| list.arguments.len())
            .sum();
        let mut bytes = Vec::with_capacity(256 + 96 * tensor_count);
        for (_, value) in &self.fields {
            value.serialize(&mut bytes);
        }
        for list in &self.tensor_lists {
            bytes.extend(list.arguments.len().to_le_bytes());
            for Argument {
                view,
                shape,
                name,
                format,
            } in list.arguments
            {
                Value::Shape(shape).serialize(&mut bytes);
                bytes.extend([view.dtype as u8, *format as u8]);
                Value::Text(name.as_deref().unwrap_or_default()).serialize(&mut bytes);
            }
        }
        let is_pairwise = self
            .tensor_lists
            .iter()
            .any(|list| list.source_and_destination.is_some());
        let hash = xxh3_128(&bytes) >> 33;
        u128::from(is_pairwise) << 127 | hash << 32 | u128::from(self.collective_index as u32)
    }

    /// One line for each field: its name, a tab and its value.
    pub fn describe(&self) -> String {
        let mut description = String::new();
        let mut add_line =
            |name: &str, value: &dyn fmt::Display| _ = writeln!(description, "{name}\t{value}");
        for (name, value) in &self.fields {
            add_line(name, value);
        }
        for list in &self.tensor_lists {
            let direction = list
                .source_and_destination
                .map_or(String::new(), |(source, destination)| {
                    format!(" sent from rank {source} to rank {destination}")
                });
            add_line(
                &format!("the number of tensors{direction}"),
                &list.arguments.len(),
            );
            for (
                index,
                Argument {
                    view,
                    shape,
                    name,
                    format,
                },
            ) in list.arguments.iter().enumerate()
            {
                add_line(
                    &format!("the name of tensor {index}{direction}"),
                    &Value::Text(name.as_deref().unwrap_or_default()),
                );
                let tensor = describe_tensor(name.as_deref(), index) + &direction;
                add_line(&format!("the length of {tensor}"), &view.len);
                add_line(&format!("the shape of {tensor}"), shape);
                add_line(&format!("the dtype of {tensor}"), &view.dtype);
                add_line(&format!("the format of {tensor}"), format);
            }
        }
        description
    }
}

/// The first field in which two descriptions differ. Each comes after the words that introduce its
/// value, such as "rank 0 has".
pub(crate) fn describe_difference(first: (&str, &str), second: (&str, &str)) -> Option<String> {
    let (first_line, second_line) = first
        .1
        .lines()
        .zip(second.1.lines())
        .find(|(a, b)| a != b)?;
    let (field_name, first_value) = first_line.split_once('\t')?;
    let (_, second_value) = second_line.split_once('\t')?;
    Some(format!(
        "{field_name}: {} {first_value}, {} {second_value}",
        first.0, second.0
    ))
}

/// The error for a mismatch. `local` and `peer` are each a rank and the description of its call.
pub(crate) fn build_mismatch_error(
    operation_name: &str,
    local: (usize, &str),
    peer: Option<(usize, &str)>,
) -> Error {
    let difference = peer.and_then(|peer| {
        let [first, second] = [local.min(peer), local.max(peer)]
            .map(|(rank, description)| (format!("rank {rank} has"), description));
        describe_difference((&first.0, first.1), (&second.0, second.1))
    });
    let difference = difference.unwrap_or_else(|| {
        let (rank, description) = local;
        let fields: Vec<_> = description
            .lines()
            .take(MAX_LISTED_FIELDS)
            .map(|line| line.replace('\t', " is "))
            .collect();
        format!(
            "this call, and the others' could not be fetched. On rank {rank}, {}",
            fields.join("; ")
        )
    });
    let advice = get_ordering_advice(operation_name);
    Error::Mismatch(format!(
        "in {operation_name}, the ranks disagree on {difference}. {advice}"
    ))
}
