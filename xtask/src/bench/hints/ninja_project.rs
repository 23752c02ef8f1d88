//! A project of about 40,000 edges for ninja to build, laid out as CMake would.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;

const LIBRARIES: usize = 400;
const SOURCES_EACH: usize = 100;

/// Each command only runs `$STEP`, so the environment sets the pace. No output is ever made.
const RULES: &str = "\
rule compile
  command = $$STEP # c++ $DEFINES $INCLUDES $FLAGS -MD -MF $DEP_FILE -o $out -c $in
  description = Building $out
rule archive
  command = $$STEP # ar qc $out $in
  description = Linking $out
";

/// The manifest expects a link named `project` to `folder` in the current folder.
pub fn write(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let mut manifest = BufWriter::new(File::create(folder.join("build.ninja"))?);
    manifest.write_all(RULES.as_bytes())?;
    for library in 0..LIBRARIES {
        let name = format!("component_{library}");
        let objects = format!("{name}/CMakeFiles/{name}.dir");
        fs::create_dir_all(folder.join(&name))?;
        let mut inputs = String::new();
        for source in 0..SOURCES_EACH {
            let file = format!("source_file_{source}.cc");
            File::create(folder.join(&name).join(&file))?;
            let object = format!("{objects}/{file}.o");
            writeln!(
                manifest,
                "build {object}: compile project/{name}/{file}
  DEFINES = -DCOMPONENT={library} -DNDEBUG
  DEP_FILE = {object}.d
  FLAGS = -O2 -g -std=c++20 -Wall -fPIC
  INCLUDES = -Iproject/{name} -Iproject/component_{}",
                library / 2
            )?;
            inputs.extend([" ", &object]);
        }
        writeln!(manifest, "build {name}/lib{name}.a: archive{inputs}")?;
    }
    Ok(manifest.flush()?)
}
