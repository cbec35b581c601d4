//! A block's state in PyTorch's words (R51), which snapshots and recordings share.

use allocheck_model::BlockState;
use serde::de::{Deserialize, Deserializer, Error};
use strum::{EnumString, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum StateName {
    ActiveAllocated,
    #[strum(to_string = "active_pending_free", serialize = "active_awaiting_free")]
    ActivePendingFree,
    Inactive,
}

impl From<StateName> for BlockState {
    fn from(name: StateName) -> BlockState {
        match name {
            StateName::ActiveAllocated => BlockState::Live,
            StateName::ActivePendingFree => BlockState::Pending,
            StateName::Inactive => BlockState::Free,
        }
    }
}

impl From<BlockState> for StateName {
    fn from(state: BlockState) -> StateName {
        match state {
            BlockState::Live => StateName::ActiveAllocated,
            BlockState::Pending => StateName::ActivePendingFree,
            BlockState::Free | BlockState::Unmapped => StateName::Inactive,
        }
    }
}

impl<'de> Deserialize<'de> for StateName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<StateName, D::Error> {
        let word = <&str>::deserialize(deserializer)?;
        word.parse().map_err(|_| D::Error::custom(format!("`{word}` is no state of a block")))
    }
}
