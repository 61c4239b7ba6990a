//! Sets of addresses, whose cost follows the number of their gaps and never their size.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;

/// An address as a number.
pub fn number_of(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

/// The address `distance` above this one, if its family has one.
pub fn above(address: IpAddr, distance: u128) -> Option<IpAddr> {
    in_family_of(address, number_of(address).checked_add(distance)?)
}

/// The address `distance` below this one, if there is one.
pub fn below(address: IpAddr, distance: u128) -> Option<IpAddr> {
    in_family_of(address, number_of(address).checked_sub(distance)?)
}

fn in_family_of(sample: IpAddr, number: u128) -> Option<IpAddr> {
    match sample {
        IpAddr::V4(_) => u32::try_from(number)
            .ok()
            .map(|bits| Ipv4Addr::from_bits(bits).into()),
        IpAddr::V6(_) => Some(Ipv6Addr::from_bits(number).into()),
    }
}

/// The subnet that an address with a prefix length lies in.
pub fn subnet_of(address: IpNetwork) -> IpNetwork {
    IpNetwork::new(address.network(), address.prefix()).unwrap_or(address)
}

/// One or more consecutive addresses of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    first: IpAddr,
    last: IpAddr,
}

impl Span {
    /// From `first` to `last`, both included; none if they are out of order or of two families.
    pub fn new(first: IpAddr, last: IpAddr) -> Option<Self> {
        (first.is_ipv4() == last.is_ipv4() && first <= last).then_some(Self { first, last })
    }

    /// What hosts may have of a subnet: all but its two ends, or all of a point-to-point one.
    pub fn hosts_of(subnet: IpNetwork) -> Self {
        let whole = Self::from(subnet);
        let inner = || Self::new(above(whole.first, 1)?, below(whole.last, 1)?);
        inner().unwrap_or(whole)
    }

    /// The lowest address.
    pub fn first(self) -> IpAddr {
        self.first
    }

    /// The highest address.
    pub fn last(self) -> IpAddr {
        self.last
    }

    /// Whether it has this address.
    pub fn contains(self, address: IpAddr) -> bool {
        (self.first..=self.last).contains(&address)
    }

    /// How many addresses it has; one too few for the whole of IPv6.
    pub fn size(self) -> u128 {
        (number_of(self.last) - number_of(self.first)).saturating_add(1)
    }

    /// The addresses that both have.
    pub fn overlap(self, other: Self) -> Option<Self> {
        Self::new(self.first.max(other.first), self.last.min(other.last))
    }

    /// Each address in turn.
    pub fn addresses(self) -> impl Iterator<Item = IpAddr> {
        (0..self.size()).map_while(move |distance| above(self.first, distance))
    }
}

impl From<IpAddr> for Span {
    fn from(address: IpAddr) -> Self {
        Self {
            first: address,
            last: address,
        }
    }
}

impl From<IpNetwork> for Span {
    fn from(subnet: IpNetwork) -> Self {
        let first = subnet.network();
        let last = match (first, subnet.mask()) {
            (IpAddr::V4(first), IpAddr::V4(mask)) => (first | !mask).into(),
            (IpAddr::V6(first), IpAddr::V6(mask)) => (first | !mask).into(),
            _ => first,
        };
        Self { first, last }
    }
}

impl Display for Span {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.first, self.last)
    }
}

/// Addresses, as sorted spans that do not touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressSet(Vec<Span>);

impl From<Span> for AddressSet {
    fn from(span: Span) -> Self {
        Self(vec![span])
    }
}

impl FromIterator<Span> for AddressSet {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut spans = Vec::from_iter(spans);
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let touches = next.first <= kept.last || above(kept.last, 1) == Some(next.first);
            if touches {
                kept.last = kept.last.max(next.last);
            }
            touches
        });
        Self(spans)
    }
}

impl AddressSet {
    /// Those of its spans that have an address within `bounds`.
    pub fn reaching_into(&self, bounds: Span) -> &[Span] {
        let from_there = &self.0[self.0.partition_point(|span| span.last < bounds.first)..];
        &from_there[..from_there.partition_point(|span| span.first <= bounds.last)]
    }

    /// What is left once `holes` are taken out. They may overlap, and be of either family.
    pub fn without(&self, holes: impl IntoIterator<Item = impl Into<Span>>) -> Self {
        let mut holes: Vec<Span> = holes.into_iter().map(Into::into).collect();
        holes.sort_unstable();
        let mut holes = holes.into_iter().peekable();
        let mut left = Vec::new();
        for &span in &self.0 {
            let mut rest = Some(span);
            while let Some(span) = rest
                && let Some(&hole) = holes.peek().filter(|hole| hole.first <= span.last)
            {
                if let Some(cut) = span.overlap(hole) {
                    left.extend(below(cut.first, 1).and_then(|last| Span::new(span.first, last)));
                    rest = above(cut.last, 1).and_then(|first| Span::new(first, span.last));
                }
                // A hole that reaches this span's end may reach into the next.
                if rest.is_some() {
                    holes.next();
                }
            }
            left.extend(rest);
        }
        Self(left)
    }

    /// How many addresses it has.
    pub fn size(&self) -> u128 {
        self.0
            .iter()
            .map(|span| span.size())
            .fold(0, u128::saturating_add)
    }

    /// Whether it has no address.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it has this address.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0
            .get(self.0.partition_point(|span| span.last < address))
            .is_some_and(|span| span.contains(address))
    }

    /// From its lowest address to its highest.
    pub fn extent(&self) -> Option<Span> {
        Span::new(self.0.first()?.first, self.0.last()?.last)
    }

    /// The address at this place, counted from the lowest and round again past the highest.
    pub fn pick(&self, place: u128) -> Option<IpAddr> {
        let mut place = place.checked_rem(self.size())?;
        for span in &self.0 {
            match place.checked_sub(span.size()) {
                Some(further) => place = further,
                None => return above(span.first, place),
            }
        }
        None
    }
}
