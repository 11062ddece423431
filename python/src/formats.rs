//! The `compression` argument, and `Policy`.

use std::sync::{Arc, Mutex};

use halfwire::{Compression, Formats};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyList, PyMapping, PySequence, PyString, PyTuple, PyType};

use crate::errors::to_exception;
use crate::lock;

/// The version that `Policy.to_dict` writes. In version 1, which has no "version" key, "rules" is a
/// dict. In version 2 it is a list of pairs, whose order survives sorting by key.
const POLICY_DICT_VERSION: i64 = 2;

/// One format: a name, None, or a torch or NumPy dtype.
#[derive(Clone, Copy)]
pub struct Format(Compression);

/// Whether `value` is a `torch.dtype` or a `numpy.dtype`. Neither library is imported.
fn is_dtype(value: &Bound<'_, PyAny>) -> bool {
    let is_dtype_class = |class: Bound<'_, PyAny>| {
        class
            .cast::<PyType>()
            .is_ok_and(|class| class.name().is_ok_and(|name| name == "dtype"))
    };
    value.get_type().mro().iter().any(is_dtype_class)
}

impl FromPyObject<'_, '_> for Format {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if value.is_none() {
            return Ok(Self(Compression::None));
        }
        let name = if let Ok(name) = value.cast::<PyString>() {
            name.to_owned()
        } else if let Ok(scalar_type) = value.cast::<PyType>()
            && scalar_type.hasattr("dtype")?
        {
            scalar_type.name()?
        } else if is_dtype(&value) {
            value.str()?
        } else {
            let names = Compression::ALL.map(Compression::name).join(", ");
            return Err(PyTypeError::new_err(format!(
                "{:.80} is not a format: choose from {names}, or use a Policy to choose by name",
                value.repr()?.to_string()
            )));
        };
        name.to_cow()?.parse().map(Self).map_err(to_exception)
    }
}

/// A format, a list of them, or a policy, which may be given as its dict.
pub enum CompressionArgument {
    All(Compression),
    Each(Vec<Compression>),
    Policy(Arc<halfwire::Policy>),
}

impl CompressionArgument {
    pub const NONE: Self = Self::All(Compression::None);
    pub const FP16: Self = Self::All(Compression::Fp16);

    pub fn formats(&self) -> Formats<'_> {
        match self {
            Self::All(format) => Formats::All(*format),
            Self::Each(formats) => Formats::Each(formats),
            Self::Policy(policy) => Formats::Policy(policy),
        }
    }
}

impl FromPyObject<'_, '_> for CompressionArgument {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(policy) = value.cast::<Policy>() {
            Ok(Self::Policy(policy.get().rules()))
        } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
            let formats = value
                .try_iter()?
                .map(|format| Ok(format?.extract::<Format>()?.0));
            formats.collect::<PyResult<_>>().map(Self::Each)
        } else if !value.is_instance_of::<PyString>() && value.hasattr("keys")? {
            Ok(Self::Policy(Policy::from_dict(&*value.cast()?)?.rules()))
        } else {
            Ok(Self::All(value.extract::<Format>()?.0))
        }
    }
}

/// Formats by tensor name: a default, and glob patterns of which the last match wins.
#[pyclass(frozen, module = "halfwire")]
pub struct Policy {
    /// The rules, which calls in progress share, and the number of changes to them.
    state: Mutex<(Arc<halfwire::Policy>, u64)>,
}

impl From<halfwire::Policy> for Policy {
    fn from(policy: halfwire::Policy) -> Self {
        Self {
            state: Mutex::new((Arc::new(policy), 0)),
        }
    }
}

impl Policy {
    fn rules(&self) -> Arc<halfwire::Policy> {
        lock(&self.state).0.clone()
    }

    fn rules_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let dict = PyDict::new(py);
        self.rules()
            .rules()
            .try_for_each(|(pattern, format)| dict.set_item(pattern, format.name()))?;
        Ok(dict)
    }
}

fn is_non_string_sequence(value: &Bound<'_, PyAny>) -> bool {
    // A dict is ruled out first: the check against the abstract class runs Python code, and would
    // discard an exception that a signal handler raises there.
    !value.is_instance_of::<PyString>()
        && !value.is_instance_of::<PyDict>()
        && value.cast::<PySequence>().is_ok()
}

/// Reads a mapping of patterns to formats, or a sequence of such pairs.
fn extract_rules(rules: &Bound<'_, PyAny>) -> PyResult<Vec<(String, Format)>> {
    let pairs = if is_non_string_sequence(rules) {
        rules.clone()
    } else if let Ok(mapping) = rules.cast::<PyMapping>() {
        mapping.items()?.into_any()
    } else {
        return Err(PyTypeError::new_err(format!(
            "a policy's rules must be a dict or a list of [pattern, format] pairs, not {}",
            rules.get_type().name()?
        )));
    };
    let extract_rule = |(index, pair): (usize, PyResult<Bound<'_, PyAny>>)| {
        let pair = pair?;
        if !is_non_string_sequence(&pair) || pair.len()? != 2 {
            return Err(PyValueError::new_err(format!(
                "rule {index} of the policy must be a [pattern, format] pair, not {pair:?}"
            )));
        }
        let pattern = pair.get_item(0)?;
        if !pattern.is_instance_of::<PyString>() {
            return Err(PyTypeError::new_err(format!(
                "the pattern of rule {index} of the policy must be a string, not {pattern:?}"
            )));
        }
        Ok((pattern.extract()?, pair.get_item(1)?.extract()?))
    };
    pairs.try_iter()?.enumerate().map(extract_rule).collect()
}

fn extract_version(value: &Bound<'_, PyAny>) -> PyResult<i64> {
    match value.extract() {
        Ok(version @ 1..=POLICY_DICT_VERSION) if !value.is_instance_of::<PyBool>() => Ok(version),
        Ok(version) if version > POLICY_DICT_VERSION => Err(PyValueError::new_err(format!(
            "the policy has version {version}, but this halfwire reads versions up to {POLICY_DICT_VERSION}: upgrade halfwire"
        ))),
        _ => Err(PyValueError::new_err(format!(
            "a policy's version must be an integer from 1 to {POLICY_DICT_VERSION}, not {value:?}"
        ))),
    }
}

#[pymethods]
impl Policy {
    #[new]
    #[pyo3(signature = (default = Format(Compression::Fp16), rules = None))]
    fn new(default: Format, rules: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let mut policy = halfwire::Policy::new(default.0);
        for (pattern, format) in rules.map(extract_rules).transpose()?.unwrap_or_default() {
            policy.set(&pattern, format.0).map_err(to_exception)?;
        }
        Ok(policy.into())
    }

    /// The format of tensors that no pattern matches.
    #[getter]
    fn default(&self) -> &'static str {
        self.rules().default_compression().name()
    }

    /// Grows with every `set`.
    #[getter]
    fn _revision(&self) -> u64 {
        lock(&self.state).1
    }

    /// Adds a rule that wins over all earlier ones. Call it between steps, on every rank.
    fn set(&self, pattern: &str, compression: Format) -> PyResult<()> {
        let (rules, revision) = &mut *lock(&self.state);
        Arc::make_mut(rules)
            .set(pattern, compression.0)
            .map_err(to_exception)?;
        *revision += 1;
        Ok(())
    }

    /// The format of the tensor called `name`.
    fn get(&self, name: &str) -> PyResult<&'static str> {
        self.rules()
            .get(name)
            .map(Compression::name)
            .map_err(to_exception)
    }

    /// Raises ValueError for a pattern that matches none of `names`.
    fn _check(&self, names: &Bound<'_, PyAny>) -> PyResult<()> {
        let names: Vec<String> = names
            .try_iter()?
            .map(|name| name?.extract())
            .collect::<PyResult<_>>()?;
        self.rules().check(&names).map_err(to_exception)
    }

    /// The policy as `{"version": 2, "default": format, "rules": [[pattern, format], ...]}`.
    fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let policy = self.rules();
        let rules: Vec<_> = policy
            .rules()
            .map(|(pattern, format)| [pattern, format.name()])
            .collect();
        let dict = PyDict::new(py);
        dict.set_item("version", POLICY_DICT_VERSION)?;
        dict.set_item("default", self.default())?;
        dict.set_item("rules", rules)?;
        Ok(dict)
    }

    /// The inverse of `to_dict`. Without "version", the other keys are optional, and "rules" may be
    /// a dict.
    #[staticmethod]
    fn from_dict(data: &Bound<'_, PyMapping>) -> PyResult<Self> {
        let mut version = 1;
        let mut default = None;
        let mut rules = None;
        let mut unknown_key = None;
        for item in data.items()? {
            let (key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = item.extract()?;
            match &*key.to_string().trim().to_lowercase() {
                "version" => version = extract_version(&value)?,
                "default" => default = Some(value),
                "rules" => rules = Some(value).filter(|rules| !rules.is_none()),
                // Reported after the version, which explains the keys of a newer halfwire.
                _ => unknown_key = unknown_key.or(Some(key)),
            }
        }
        if let Some(key) = unknown_key {
            return Err(PyValueError::new_err(format!(
                "a policy has the keys \"version\", \"default\" and \"rules\", not {key:?}: patterns go under \"rules\""
            )));
        }
        if version > 1 && !(default.is_some() && rules.as_ref().is_some_and(is_non_string_sequence))
        {
            return Err(PyValueError::new_err(format!(
                "a policy of version {version} needs \"default\", and \"rules\" as a list of [pattern, format] pairs"
            )));
        }
        let default = default.map_or(Ok(Format(Compression::Fp16)), |format| format.extract())?;
        Self::new(default, rules.as_ref())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<impl IntoPyObject<'py> + use<'py>> {
        Ok((
            py.get_type::<Self>(),
            (self.default(), self.rules_dict(py)?),
        ))
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.rules() == other.rules()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!(
            "Policy('{}', {})",
            self.default(),
            self.rules_dict(py)?.repr()?
        ))
    }
}
