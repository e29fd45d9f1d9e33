//! A sandbox never has a second writable copy, and no acknowledged write is missing from it.

use std::collections::BTreeMap;

use super::{Verdict, require};
use crate::trace::{Event, Outcome};
use crate::{Plan, Trace};

pub fn check(_: &Plan, trace: &Trace) -> Verdict {
    // When each cell was made; and for each sandbox, that of the youngest which has been in use.
    let (mut made, mut in_use) = (BTreeMap::new(), BTreeMap::new());
    for (index, event) in trace.events() {
        match event {
            Event::CellMade { sandbox: cell, .. } => drop(made.insert(cell, index)),
            Event::Wrote(cell) | Event::Ran { sandbox: cell, .. } | Event::Activated(cell)
                if cell.member.is_some() =>
            {
                let (age, youngest) =
                    (made.get(cell).copied().unwrap_or(0), in_use.entry(&cell.member).or_insert(0));
                // The hub hears of an activation only after it.
                require(age >= *youngest || matches!(event, Event::Activated(_)), index, || {
                    format!("{cell} was changed after a later copy had taken over")
                })?;
                *youngest = age.max(*youngest);
            }
            Event::Ended(op, Outcome::Missing(file)) => {
                return Err((index, format!("op {op} wrote {file}, and it is gone")));
            }
            _ => {}
        }
    }
    Ok(())
}
