//! The results file: a line of JSON for each answer. It is also the record of what is done.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

pub struct Results {
    path: PathBuf,
    file: File,
    ids: BTreeSet<u32>,
}

impl Results {
    /// Opens the file to add to it, or makes it.
    pub fn open(path: &Path) -> Result<Self> {
        if let Some(directory) = path.parent() {
            fs::create_dir_all(directory)?;
        }
        File::options().create(true).append(true).open(path)?;
        let ids = tidy(path)?;
        Ok(Self {
            path: path.to_owned(),
            file: File::options().append(true).open(path)?,
            ids,
        })
    }

    pub fn contains(&self, id: u32) -> bool {
        self.ids.contains(&id)
    }

    /// Unbuffered, so that a crash loses no answer that was added.
    pub fn add(&mut self, id: u32, text: &str) -> Result<()> {
        let line = format!("{}\n", json!({ "id": id, "text": text }));
        self.file.write_all(line.as_bytes())?;
        self.ids.insert(id);
        Ok(())
    }

    /// Puts the answers that filled an earlier run's gaps in their places, and returns the ids that
    /// the file really has.
    pub fn close(self) -> Result<BTreeSet<u32>> {
        self.file.sync_all()?;
        drop(self.file);
        tidy(&self.path)
    }
}

/// Leaves the file with whole lines in order of id, and returns the ids. A last line that a crash
/// cut short is dropped. Any other damage is an error, and the file is not touched.
fn tidy(path: &Path) -> Result<BTreeSet<u32>> {
    let before = fs::read(path)?;
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(before.split_inclusive(|&byte| byte == b'\n')) {
        let json = line.trim_ascii();
        let answer: Value = match serde_json::from_slice(json) {
            Ok(answer) => answer,
            Err(_) if json.is_empty() => continue,
            Err(error) if error.is_eof() && !line.ends_with(b"\n") => {
                eprintln!("Line {number} was cut short, so its prompt will be sent again.");
                continue;
            }
            Err(_) => bail!("line {number} is not JSON"),
        };
        let id = answer["id"].as_u64().and_then(|id| u32::try_from(id).ok());
        let id = id.with_context(|| format!("line {number} has no prompt's \"id\""))?;
        lines.push((id, json));
    }
    lines.sort_by_key(|&(id, _)| id);

    let after: Vec<_> = lines.iter().flat_map(|&(_, json)| [json, b"\n"]).collect();
    let after = after.concat();
    if after != before {
        replace(path, &after)?;
    }
    Ok(lines.iter().map(|&(id, _)| id).collect())
}

/// A crash leaves either the old contents or the new.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let new = beside(path, ".new");
    let mut file = File::create(&new)?;
    file.write_all(contents)?;
    file.sync_all()?;
    Ok(fs::rename(new, path)?)
}

pub fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
