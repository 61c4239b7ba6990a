//! The frames that anyone on a rail can send to an agent: LLDP, and probes.

use netlink::{LldpFrame, Probe};

/// A switch's texts are short and printable, and the reply to a probe is no larger than the probe.
pub fn check(input: &[u8]) -> bool {
    let lldp = LldpFrame::parse(input).inspect(|frame| {
        for text in frame.system_name.iter().chain([&frame.port]) {
            assert!((1..=255).contains(&text.chars().count()), "{text:?}");
            assert!(
                !text.contains(char::is_control) && text.trim() == text,
                "{text:?}"
            );
        }
    });
    let probe = Probe::parse(input).inspect(|probe| {
        let reply = probe.reply(1).to_frame();
        assert!(reply.len() <= input.len());
        assert_eq!(Probe::parse(&reply), Some(probe.reply(1)));
    });
    lldp.is_some() || probe.is_some()
}
