//! A plugin as a transport.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use oxccl_core::{Region, Result, Settings, ensure, error};
use oxccl_transport::{Channel, Memory, Registration, Transport, Wire};

use crate::channel::PluginChannel;
use crate::closing::Closer;
use crate::connection::Connection;
use crate::context::Context;
use crate::registry::{Registered, Registry};
use crate::{abi, lock, setup};

/// How long a connection may take to be made, unless `OXCCL_TIMEOUT` is shorter. Both ends are at work by then.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Network {
    context: Arc<Context>,
    registry: Arc<Registry>,
    /// A connection to this rank itself, made when device memory is first registered.
    loopback: Mutex<Option<[Connection; 2]>>,
    closer: Arc<Closer>,
    patience: Duration,
}

impl Network {
    pub fn new(context: Arc<Context>, settings: &Settings) -> Result<Self> {
        let patience = settings.timeout.map_or(PATIENCE, |timeout| timeout.min(PATIENCE));
        let closer = Arc::new(Closer::new(context.listen()?.0));
        Ok(Self { context, registry: Arc::default(), loopback: Mutex::new(None), closer, patience })
    }

    /// A channel cannot stage device memory, so a refusal has to be found while the caller still can.
    fn try_pinning(&self, region: &Registered, all: Memory) -> Result<()> {
        let name = &self.context.plugin.name;
        let takes_it = self.context.device.memory_kinds & abi::DEVICE != 0;
        ensure!(takes_it, InvalidUsage, "the network plugin {name} takes only host memory");
        let mut loopback = lock(&self.loopback);
        let [connection, _] = match &mut *loopback {
            Some(ends) => ends,
            none => none.insert(setup::connect_to_self(&self.context, self.patience)?),
        };
        region.pin(connection, all).map(drop)
    }
}

impl Transport for Network {
    fn describe(&self) -> String {
        let Context { plugin, device, .. } = &*self.context;
        format!("{} (plugin v{}, {})", plugin.name, plugin.version, device.name)
    }

    fn megabytes_per_s(&self) -> Option<u32> {
        u32::try_from(self.context.device.megabits_per_s / 8).ok().filter(|&speed| speed > 0)
    }

    fn connect(&self, wire: &mut dyn Wire) -> Result<Box<dyn Channel>> {
        let parts = setup::connect(&self.context, wire, self.patience)?;
        Ok(Box::new(PluginChannel::new(parts, self.registry.clone(), self.closer.clone())))
    }

    unsafe fn register(&self, region: &Region) -> Result<Registration> {
        let (range, is_on_device) = (region.range(), region.is_on_device);
        let refusal = |cause| error!(InvalidUsage, "cannot register {} bytes: {cause}", range.len());
        // Before version 8, `regMr` takes its size as an `int`.
        let max_bytes = if self.context.plugin.version < 8 { 1 << 30 } else { usize::MAX };
        let registered = Registered::new(region, max_bytes).map_err(refusal)?;
        if is_on_device {
            self.try_pinning(&registered, Memory { address: range.start, len: range.len(), is_on_device })
                .map_err(refusal)?;
        }
        Ok(self.registry.add(range, registered))
    }
}
