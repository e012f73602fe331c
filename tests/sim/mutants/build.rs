//! Makes the copies of `src/protocol` and `src/claims` that hold every mutant, each behind a switch.

#![allow(dead_code, reason = "only the edits matter here")]

mod claim_patches;
mod patches;

use std::fs;
use std::path::{Path, PathBuf};

fn main() -> std::io::Result<()> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let (mut root, mut numbers) = (String::new(), 0..);
    for (module, mutants) in [("protocol", patches::MUTANTS), ("claims", claim_patches::MUTANTS)] {
        let (original, copy) = (format!("../../src/{module}"), out.join(module));
        println!("cargo::rerun-if-changed={original}");
        // Files of an earlier build may have been renamed since.
        let _ = fs::remove_dir_all(&copy);
        copy_folder(Path::new(&original), &copy)?;
        root += &format!("#[allow(clippy::all)] #[path = {:?}] mod {module};\n", copy.join("mod.rs"));
        for (mutant, number) in mutants.iter().zip(&mut numbers) {
            for (file, text, replacement) in mutant.edits {
                let source = fs::read_to_string(copy.join(file)).unwrap_or_default();
                let found = source.matches(text).count();
                if found != 1 {
                    // Only the program that includes the copy fails, so a soak still builds.
                    let error =
                        format!("a mutant is out of date: `{text}` stands {found} times in src/{module}/{file}");
                    root += &format!("compile_error!({error:?});\n");
                    continue;
                }
                let replacement = replacement.replace("BROKEN", &format!("crate::broken({number})")).replace('@', text);
                fs::write(copy.join(file), source.replace(text, &replacement))?;
            }
        }
    }
    fs::write(out.join("mutated.rs"), root)
}

fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        match entry.file_type()?.is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name()))?,
            false => drop(fs::copy(entry.path(), to.join(entry.file_name()))?),
        }
    }
    Ok(())
}
