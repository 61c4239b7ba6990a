//! Comparing things that should be alike, such as a node's rails or a job's pods.

use crate::report::finding::{Finding, Status, Topic, some_of};
use crate::report::{group_by, majority};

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
    ///
    /// Where the usual value is wrong, one finding names those that have it, and a sibling that is right gets none.
    pub fn of(&self, siblings: &[Sibling]) -> Vec<Finding> {
        let Some((usual, count)) = majority(siblings.iter().map(|sibling| &sibling.value)) else {
            return Vec::from_iter((!siblings.is_empty()).then(|| self.of_tie(siblings)));
        };
        let (whole, kind) = (Topic::new(self.whole, self.check), self.kind);
        let (alike, mut odd): (Vec<_>, Vec<_>) =
            siblings.iter().partition(|sibling| sibling.value == *usual);
        let of_alike = match siblings {
            [only] => format!("{} has {usual}", only.description),
            _ if odd.is_empty() => format!("all {count} {kind} have {usual}"),
            _ => {
                let subjects = some_of(alike.iter().map(|sibling| &sibling.subject));
                let all = siblings.len();
                format!("{count} of {all} {kind} have {usual}: {subjects}")
            }
        };
        let mut findings = Vec::new();
        if alike[0].is_wrong {
            findings.push(whole.finding(self.status, of_alike, self.remedy));
            odd.retain(|sibling| sibling.is_wrong);
        } else if odd.is_empty() {
            findings.push(whole.ok(of_alike));
        }
        for sibling in odd {
            let (own, value) = (&sibling.description, &sibling.value);
            let message = format!("{own} has {value}, but {count} other {kind} have {usual}");
            let topic = Topic::new(&sibling.subject, self.check);
            findings.push(topic.finding(self.status, message, self.remedy));
        }
        findings
    }

    fn of_tie(&self, siblings: &[Sibling]) -> Finding {
        let describe = |(value, alike): (_, Vec<&Sibling>)| {
            let descriptions = alike.iter().map(|sibling| &sibling.description);
            format!("{value} on {}", some_of(descriptions))
        };
        let by_value = group_by(siblings, |sibling| Some(&sibling.value));
        let groups = Vec::from_iter(by_value.into_iter().map(describe)).join("; ");
        let message = format!("the {} differ: {groups}", self.kind);
        Topic::new(self.whole, self.check).finding(self.status, message, self.remedy)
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
            is_wrong: matches!(value, 'x' | 'y'),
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

    #[test]
    fn where_most_are_wrong_they_are_named_and_the_right_one_is_not() {
        assert_eq!(
            compare("xaxy"),
            [
                "warning node: 2 of 4 ports have x: 0, 2",
                "warning 3: port 3 has y, but 2 other ports have x"
            ]
        );
    }
}
