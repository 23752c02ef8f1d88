//! Writes a container image of one layer, as an archive in the OCI image layout. The same files
//! always give the same bytes.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::CommandExt;

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

/// `name` ends with a tag. `execution` is the `config` member of the image's configuration.
pub fn write_archive(root: &Path, name: &str, execution: Value, archive: &Path) -> Result<()> {
    let layout = Layout::new()?;
    let scratch = TempDir::with_prefix("memprofd-layer-")?;
    let (tar, compressed) = (scratch.path().join("layer"), scratch.path().join("layer.gz"));
    write_tar(root, &tar)?;
    Command::new("gzip").args(["--no-name", "--keep"]).arg(&tar).run()?;
    let layer = layout.add(LAYER, &fs::read(compressed)?)?;

    let config = json!({
        "created": "1970-01-01T00:00:00Z",
        "architecture": "amd64",
        "os": "linux",
        "config": execution,
        "rootfs": { "type": "layers", "diff_ids": [digest(&tar)?] },
    });
    let config = layout.add(CONFIG, config.to_string().as_bytes())?;
    let manifest =
        json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer] });
    let mut manifest = layout.add(MANIFEST, manifest.to_string().as_bytes())?;
    manifest["platform"] = json!({ "architecture": "amd64", "os": "linux" });
    manifest["annotations"] =
        json!({ "io.containerd.image.name": name, "org.opencontainers.image.ref.name": name });

    let index = json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": [manifest] });
    layout.write("index.json", &index)?;
    layout.write("oci-layout", &json!({ "imageLayoutVersion": "1.0.0" }))?;
    // `docker load` reads only this file.
    let [config, layer] = [config, layer].map(|it| blob_path(it["digest"].as_str().unwrap()));
    layout.write(
        "manifest.json",
        &json!([{ "Config": config, "RepoTags": [name], "Layers": [layer] }]),
    )?;
    super::set_modes(layout.0.path())?;
    write_tar(layout.0.path(), archive)
}

struct Layout(TempDir);

impl Layout {
    fn new() -> Result<Self> {
        let folder = TempDir::with_prefix("memprofd-layout-")?;
        fs::create_dir_all(folder.path().join("blobs/sha256"))?;
        Ok(Self(folder))
    }

    /// Stores a blob under its digest, and returns its descriptor.
    fn add(&self, media_type: &str, bytes: &[u8]) -> Result<Value> {
        let unnamed = self.0.path().join("blob");
        fs::write(&unnamed, bytes)?;
        let digest = digest(&unnamed)?;
        fs::rename(unnamed, self.0.path().join(blob_path(&digest)))?;
        Ok(json!({ "mediaType": media_type, "digest": digest, "size": bytes.len() }))
    }

    fn write(&self, name: &str, content: &Value) -> Result<()> {
        Ok(fs::write(self.0.path().join(name), content.to_string())?)
    }
}

fn blob_path(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}

fn digest(file: &Path) -> Result<String> {
    let printed = Command::new("sha256sum").stdin(File::open(file)?).capture()?.stdout;
    Ok(format!("sha256:{}", printed.split(' ').next().context("sha256sum printed nothing")?))
}

/// The entries are named one by one, since not every reader finds `index.json` as `./index.json`.
fn write_tar(folder: &Path, archive: &Path) -> Result<()> {
    let mut entries: Vec<_> =
        fs::read_dir(folder)?.map(|it| Ok(it?.file_name())).collect::<Result<_>>()?;
    entries.sort();
    let mut tar = Command::new("tar");
    tar.args(["--format=gnu", "--sort=name", "--mtime=@0"]);
    tar.args(["--owner=0", "--group=0", "--numeric-owner", "--create", "--file"]).arg(archive);
    tar.arg("--directory").arg(folder).args(entries).run()
}
