//! Files that arrive in several requests and replace their target only once they are whole.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use http::StatusCode;
use sbx_io::{Random, lock};
use sbx_protocol::ids::UploadId;
use sbx_protocol::limits;

use crate::activity::Activity;
use crate::error::ApiError;
use crate::seams::FileWriter;

pub struct Upload {
    pub path: PathBuf,
    pub writer: Arc<dyn FileWriter>,
    pub activity: Activity,
}

pub struct Uploads {
    random: Arc<dyn Random>,
    open: Mutex<BTreeMap<UploadId, Arc<Upload>>>,
}

impl Uploads {
    pub fn new(random: Arc<dyn Random>) -> Self {
        Self { random, open: Mutex::default() }
    }

    pub fn add(&self, path: PathBuf, writer: Arc<dyn FileWriter>) -> Result<UploadId, ApiError> {
        let mut open = lock(&self.open);
        if open.len() >= limits::OPEN_UPLOADS {
            let message = format!("{} uploads are open already", limits::OPEN_UPLOADS);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        let id = UploadId::from_random(self.random.bytes());
        open.insert(id.clone(), Arc::new(Upload { path, writer, activity: Activity::new() }));
        Ok(id)
    }

    pub fn get(&self, id: &UploadId) -> Result<Arc<Upload>, ApiError> {
        lock(&self.open).get(id).cloned().ok_or_else(|| unknown(id))
    }

    pub fn take(&self, id: &UploadId) -> Result<Arc<Upload>, ApiError> {
        lock(&self.open).remove(id).ok_or_else(|| unknown(id))
    }

    pub fn drop_abandoned(&self) {
        lock(&self.open).retain(|_, upload| !upload.activity.expired(Some(limits::UPLOAD_IDLE)));
    }
}

fn unknown(id: &UploadId) -> ApiError {
    ApiError::not_found(format!("no open upload {id}"))
}
