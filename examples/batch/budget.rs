//! What the pool has spent, in a file, so that the next run does not start with a full quota.

use std::{fs, io::ErrorKind, path::Path, time::SystemTime};

use anyhow::Result;
use permit_pool::{Pool, SavedPool, clock::TokioClock};

use crate::results::replace;

pub fn save(pool: &Pool<TokioClock>, path: &Path) -> Result<()> {
    let json = serde_json::to_vec(&(pool.save(), SystemTime::now()))?;
    replace(path, &json)
}

/// The first run has no file.
pub fn restore(pool: &Pool<TokioClock>, path: &Path) -> Result<()> {
    let json = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        json => json?,
    };
    let (saved, at): (SavedPool, SystemTime) = serde_json::from_slice(&json)?;
    // If the system's clock was set back, no time counts as having passed.
    pool.restore(saved, at.elapsed().unwrap_or_default());
    Ok(())
}
