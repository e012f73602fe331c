//! Imports point one way, down the layers that `ARCHITECTURE.md` lists.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The layer of each module, from the page's table: a row starts with the layer's number and the module's name.
fn layers() -> BTreeMap<String, u32> {
    let row = |line: &str| {
        let mut cells = line.strip_prefix('|')?.split('|').map(str::trim);
        let layer = cells.next()?.parse().ok()?;
        Some((cells.next()?.trim_matches('`').to_owned(), layer))
    };
    fs::read_to_string(repo("ARCHITECTURE.md")).unwrap().lines().filter_map(row).collect()
}

/// Each source file of the library, with its path below `src`.
fn sources(dir: &Path) -> Vec<(PathBuf, String)> {
    let of_entry = |path: PathBuf| match path.is_dir() {
        true => sources(&path),
        false => vec![(path.strip_prefix(repo("src")).unwrap().into(), fs::read_to_string(&path).unwrap())],
    };
    let all = fs::read_dir(dir).unwrap().flat_map(|entry| of_entry(entry.unwrap().path()));
    all.filter(|(path, _)| !["bin", "lib", "main"].contains(&module_of(path))).collect()
}

fn module_of(path: &Path) -> &str {
    path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs")
}

/// The modules that a file names from the crate's root, which is `crate::` or `super::` written `depth` times.
fn imports(source: &str, depth: usize) -> BTreeSet<String> {
    let code: String = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    // Tests at the end of a file are one module deeper.
    let product = code.split("#[cfg(test)]mod tests {").next().unwrap();
    let supers = "super::".repeat(depth);
    let paths = code.split("crate::").skip(1).chain(product.split(&supers).skip(1));
    paths.flat_map(first_names).collect()
}

/// `a` of `a::b`, or `a` and `c` of `{a::{b}, c}`.
fn first_names(path: &str) -> Vec<String> {
    let name = |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let (mut names, mut depth) = (Vec::new(), 0);
    for (at, c) in path.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (c, depth) {
            (_, 0) if at == 0 => return vec![name(path)],
            (_, 0) => break,
            ('{' | ',', 1) => names.push(name(&path[at + 1..])),
            _ => {}
        }
    }
    names.retain(|name: &String| !name.is_empty());
    names
}

#[test]
fn the_page_lists_every_module() {
    let sources = sources(&repo("src"));
    let modules: BTreeSet<_> = sources.iter().map(|(path, _)| module_of(path)).collect();
    assert_eq!(modules, layers().keys().map(String::as_str).collect());
}

#[test]
fn a_module_imports_only_from_lower_layers() {
    let (layers, mut upward) = (layers(), Vec::new());
    for (path, source) in sources(&repo("src")) {
        let (module, depth) = (module_of(&path), path.iter().count() - usize::from(path.ends_with("mod.rs")));
        for import in imports(&source, depth) {
            if import != module && layers.get(&import).is_some_and(|layer| *layer >= layers[module]) {
                upward.push(format!("src/{} imports {import}", path.display()));
            }
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

#[test]
fn the_three_features_share_a_layer_so_none_imports_another() {
    let layers = layers();
    assert_eq!([layers["peers"]; 2], [layers["fencing"], layers["readiness"]]);
}

#[test]
fn only_cluster_uses_the_kubernetes_client() {
    for (path, source) in sources(&repo("src")).iter().filter(|(path, _)| module_of(path) != "cluster") {
        assert!(!source.contains("kube::") && !source.contains("k8s_openapi"), "src/{}", path.display());
    }
}

#[test]
fn every_way_to_write_an_import_is_found() {
    let source = "use crate::a::X;\nuse crate::{b, c::{self, Y},\n d};\nfn f() { super::super::e::g() }\n// crate::z";
    assert_eq!(Vec::from_iter(imports(source, 2)), ["a", "b", "c", "d", "e"]);
}
