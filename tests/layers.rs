//! Checks that the crate's modules import only from lower layers.

use std::fs;
use std::path::{Path, PathBuf};

/// From the top layer to the bottom one.
const LAYERS: [&str; 23] = [
    "diagnosis",
    "checksum",
    "codec",
    "communicator",
    "report",
    "backend",
    "schedule",
    "control",
    "transport",
    "engine",
    "plan",
    "policy",
    "format",
    "tensor",
    "sys",
    "launcher",
    "stats",
    "config",
    "timeout",
    "buffer",
    "sync",
    "error",
    "testing",
];

fn list_source_files(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return vec![path.into()];
    }
    let entries = fs::read_dir(path).unwrap();
    entries
        .flat_map(|entry| list_source_files(&entry.unwrap().path()))
        .collect()
}

/// The first name after each `crate::` outside comments.
fn list_imported_names(source: &str) -> impl Iterator<Item = &str> {
    let code_lines = source
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"));
    let paths = code_lines.flat_map(|line| line.split("crate::").skip(1));
    paths.filter_map(|path| {
        path.split(|c: char| !c.is_alphanumeric() && c != '_')
            .next()
    })
}

fn find_layer(module_name: &str) -> Option<usize> {
    LAYERS.iter().position(|&layer| layer == module_name)
}

#[test]
fn modules_import_only_from_lower_layers() {
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let module_path = entry.unwrap().path();
        let module_name = module_path.file_stem().unwrap().to_str().unwrap();
        if module_name == "lib" {
            continue;
        }
        let layer =
            find_layer(module_name).unwrap_or_else(|| panic!("add {module_name} to LAYERS"));
        for file in list_source_files(&module_path) {
            for name in list_imported_names(&fs::read_to_string(&file).unwrap()) {
                assert!(
                    find_layer(name).is_some_and(|imported_layer| imported_layer >= layer),
                    "{} imports crate::{name}, which is not a layer below {module_name}",
                    file.display()
                );
            }
        }
    }
}
