//! Damage to the pool cache. Each returns the name of the file that it changed.

use sbx_protocol::jobs::Job;

use super::strike::is_impostor;
use crate::Scene;

const STOCK_FILE: &str =
    r#"{"version":2,"pool_id":"p","hosts":[{"job_id":"j","base_url":"https://j--49983.x"}]}"#;

fn change(scene: &Scene, change: impl FnOnce(&str, String) -> Option<String>) -> Option<String> {
    let (name, text) = scene.pick(&scene.store.files())?;
    scene.store.put(&name, change(&name, text)?);
    Some(name)
}

pub fn truncate(scene: &Scene) -> Option<String> {
    let kept = usize::from(scene.random.bytes::<1>()[0]);
    change(scene, |_, text| Some(text.get(..text.len() * kept / 256)?.into()))
}

/// To an impostor's job, if there is one.
pub fn edit(scene: &Scene, jobs: &[Job]) -> Option<String> {
    let other = jobs
        .iter()
        .find(|job| is_impostor(job))
        .map_or("0123456789abcdef01234567", |job| job.id.as_str());
    change(scene, |_, text| {
        Some(text.replace(
            jobs.iter().rev().find(|job| text.contains(job.id.as_str()))?.id.as_str(),
            other,
        ))
    })
}

pub fn replace(scene: &Scene) -> Option<String> {
    let files = scene.store.files();
    change(scene, |name, _| {
        Some(
            files
                .into_iter()
                .find(|(other, _)| other != name)
                .map_or(STOCK_FILE.into(), |(_, text)| text),
        )
    })
}
