//! Makes the copy of `src/protocol` that holds every mutant, each behind a switch.

#[allow(dead_code, reason = "only the edits matter here")]
mod patches;

use std::fs;
use std::path::{Path, PathBuf};

const ORIGINAL: &str = "../../src/protocol";

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed={ORIGINAL}");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let copy = out.join("protocol");
    // Files of an earlier build may have been renamed since.
    let _ = fs::remove_dir_all(&copy);
    copy_folder(Path::new(ORIGINAL), &copy)?;
    let mut root = format!("#[allow(clippy::all)] #[path = {:?}] mod protocol;\n", copy.join("mod.rs"));
    for (number, mutant) in patches::MUTANTS.iter().enumerate() {
        for (file, text, replacement) in mutant.edits {
            let source = fs::read_to_string(copy.join(file)).unwrap_or_default();
            let found = source.matches(text).count();
            if found != 1 {
                // Only the program that includes the copy fails, so a soak still builds.
                let error = format!("patches.rs is out of date: `{text}` stands {found} times in src/protocol/{file}");
                root += &format!("compile_error!({error:?});\n");
                continue;
            }
            let replacement = replacement.replace("BROKEN", &format!("crate::broken({number})")).replace('@', text);
            fs::write(copy.join(file), source.replace(text, &replacement))?;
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
