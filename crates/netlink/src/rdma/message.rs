//! The RDMA core's netlink messages: a command and a flat list of attributes.

use anyhow::{Context, Result};
use rtnetlink::packet_core::{
    DefaultNla, Emitable, NetlinkSerializable, NlaBuffer, parse_u8, parse_u32, parse_u64,
};

use crate::channel::parse_text;
use crate::link::attributes;

/// `RDMA_NL_NLDEV`, in the upper bits of a message's type.
const DEVICE_SERVICE: u16 = 5 << 10;

/// `RDMA_NLDEV_CMD_*`.
#[derive(Clone, Copy, Debug)]
pub enum Command {
    Get = 1,
    Set = 2,
    NewLink = 3,
    DeleteLink = 4,
    GetPort = 5,
    GetSystem = 6,
    SetSystem = 7,
    GetCharacterDevice = 15,
}

/// `RDMA_NLDEV_ATTR_*`.
#[derive(Clone, Copy, Debug)]
pub enum Key {
    DeviceIndex = 1,
    DeviceName = 2,
    PortIndex = 3,
    NodeGuid = 6,
    PortState = 12,
    LinkIndex = 50,
    LinkName = 51,
    LinkType = 65,
    NamespaceMode = 66,
    Protocol = 67,
    NamespaceDescriptor = 68,
    CharacterDeviceType = 69,
    CharacterDeviceName = 70,
}

#[derive(Clone, Debug)]
pub struct RdmaMessage {
    command: Command,
    attributes: Vec<DefaultNla>,
}

impl RdmaMessage {
    pub fn new(command: Command) -> Self {
        Self {
            command,
            attributes: Vec::new(),
        }
    }

    pub fn about(command: Command, device: u32) -> Self {
        Self::new(command).number(Key::DeviceIndex, device)
    }

    pub fn bytes(mut self, key: Key, value: &[u8]) -> Self {
        self.attributes
            .push(DefaultNla::new(key as u16, value.to_vec()));
        self
    }

    pub fn number(self, key: Key, value: u32) -> Self {
        self.bytes(key, &value.to_ne_bytes())
    }

    pub fn text(self, key: Key, value: &str) -> Self {
        self.bytes(key, &[value.as_bytes(), &[0]].concat())
    }
}

impl NetlinkSerializable for RdmaMessage {
    fn message_type(&self) -> u16 {
        DEVICE_SERVICE + self.command as u16
    }

    fn buffer_len(&self) -> usize {
        self.attributes.as_slice().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        self.attributes.as_slice().emit(buffer);
    }
}

pub struct RdmaReply<'a>(Vec<NlaBuffer<&'a [u8]>>);

impl<'a> RdmaReply<'a> {
    pub fn decode(payload: &'a [u8]) -> Result<Self> {
        attributes(payload).map(Self)
    }

    fn value(&self, key: Key) -> Result<&[u8]> {
        let attribute = self
            .0
            .iter()
            .find(|attribute| attribute.kind() == key as u16);
        Ok(attribute
            .with_context(|| format!("the RDMA core's reply lacks {key:?}"))?
            .value())
    }

    pub fn u8(&self, key: Key) -> Result<u8> {
        Ok(parse_u8(self.value(key)?)?)
    }

    pub fn u32(&self, key: Key) -> Result<u32> {
        Ok(parse_u32(self.value(key)?)?)
    }

    pub fn u64(&self, key: Key) -> Result<u64> {
        Ok(parse_u64(self.value(key)?)?)
    }

    pub fn text(&self, key: Key) -> Result<String> {
        self.value(key).map(parse_text)
    }
}
