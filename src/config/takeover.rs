//! Where the Kafka Connect sink that `start = "connect"` takes over from keeps its progress.

use super::section::Section;
use super::start::Start;
use crate::error::Result;

#[derive(Clone, Debug)]
pub struct TakeoverSettings {
    /// The group that the sink's tasks are members of.
    pub group: String,
    /// The group that holds the source's offsets, and that the control topic's events name.
    pub offsets_group: String,
    pub control_topic: String,
    /// Where a table begins that the sink never wrote to.
    pub otherwise: Start,
    /// Whether to go on where Kafka cannot show that the sink is stopped and has committed all its files.
    pub accept_unchecked: bool,
}

impl TakeoverSettings {
    pub fn read(section: &mut Section, name: Option<&str>) -> Result<Option<Self>> {
        let group = section.text("group")?.or_else(|| name.map(|name| format!("connect-{name}")));
        let (offsets_group, control_topic) = (section.text("offsets_group")?, section.text("control_topic")?);
        let otherwise = section.choice("otherwise", &[("earliest", Start::Earliest), ("latest", Start::Latest)])?;
        let accept_unchecked = section.flag("accept_unchecked")?.unwrap_or(false);
        if name.is_some() && group.as_deref() == name {
            return Err(section.invalid("group", "it is also `name`; give Frazil a consumer group of its own"));
        }
        Ok(group.map(|group| Self {
            offsets_group: offsets_group.unwrap_or_else(|| group.clone()),
            group,
            control_topic: control_topic.unwrap_or_else(|| "control-iceberg".into()),
            otherwise: otherwise.unwrap_or_default(),
            accept_unchecked,
        }))
    }
}
