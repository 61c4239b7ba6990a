//! Comparing things that should be alike, such as a node's rails or a job's pods.

use std::collections::BTreeMap;

use crate::report::finding::{Finding, Status, Topic, some_of};
use crate::report::majority;

/// One thing's value.
pub struct Sibling {
    /// The subject of its finding.
    pub subject: String,
    /// The thing in a message.
    pub description: String,
    /// It follows "has" and "have" in a message.
    pub value: String,
    /// Whether the value is wrong even if all siblings have it.
    pub is_wrong: bool,
}

/// What is compared, and what a difference means.
pub struct Comparison<'a> {
    /// The subject of the finding about all siblings.
    pub whole: &'a str,
    /// The siblings' kind, in the plural.
    pub kind: &'a str,
    pub check: &'static str,
    pub status: Status,
    pub remedy: &'a str,
}

impl Comparison<'_> {
    /// One finding for each odd sibling; or one for all, if they agree or if no value is the usual one.
    pub fn of(&self, siblings: &[Sibling]) -> Vec<Finding> {
        let (whole, kind) = (Topic::new(self.whole, self.check), self.kind);
        match majority(siblings.iter().map(|sibling| &sibling.value)) {
            _ if siblings.is_empty() => Vec::new(),
            Some((usual, count)) if count == siblings.len() => {
                let message = match count {
                    1 => format!("{} has {usual}", siblings[0].description),
                    _ => format!("all {count} {kind} have {usual}"),
                };
                vec![if siblings[0].is_wrong {
                    whole.finding(self.status, message, self.remedy)
                } else {
                    whole.ok(message)
                }]
            }
            Some((usual, count)) => {
                let odd = siblings.iter().filter(|sibling| sibling.value != *usual);
                Vec::from_iter(odd.map(
                    |Sibling {
                         subject,
                         description,
                         value,
                         ..
                     }| {
                        let message = format!(
                            "{description} has {value}, but {count} other {kind} have {usual}"
                        );
                        Topic::new(subject, self.check).finding(self.status, message, self.remedy)
                    },
                ))
            }
            None => {
                let mut by_value = BTreeMap::<&str, Vec<&str>>::new();
                for sibling in siblings {
                    by_value
                        .entry(&sibling.value)
                        .or_default()
                        .push(&sibling.description);
                }
                let groups = Vec::from_iter(
                    by_value
                        .iter()
                        .map(|(value, all)| format!("{value} on {}", some_of(all))),
                );
                vec![whole.finding(
                    self.status,
                    format!("the {kind} differ: {}", groups.join("; ")),
                    self.remedy,
                )]
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compare(values: &str) -> Vec<String> {
        let sibling = |(number, value): (usize, char)| Sibling {
            subject: number.to_string(),
            description: format!("port {number}"),
            value: value.into(),
            is_wrong: value == 'x',
        };
        let comparison = Comparison {
            whole: "node",
            kind: "ports",
            check: "x",
            status: Status::Warning,
            remedy: "",
        };
        let findings = comparison.of(&Vec::from_iter(values.chars().enumerate().map(sibling)));
        Vec::from_iter(findings.iter().map(|finding| {
            format!(
                "{} {}: {}",
                finding.status.name(),
                finding.subject,
                finding.message
            )
        }))
    }

    #[test]
    fn the_odd_one_is_named_and_in_a_tie_all_are() {
        assert_eq!(compare("a"), ["ok node: port 0 has a"]);
        assert_eq!(compare("xx"), ["warning node: all 2 ports have x"]);
        assert_eq!(compare("aa"), ["ok node: all 2 ports have a"]);
        assert_eq!(
            compare("aba"),
            ["warning 1: port 1 has b, but 2 other ports have a"]
        );
        assert_eq!(
            compare("ab"),
            ["warning node: the ports differ: a on port 0; b on port 1"]
        );
    }
}
