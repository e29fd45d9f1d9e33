use std::io;
use std::net::Ipv4Addr;

use async_trait::async_trait;
use sbx_io::{Dial, Listener, Stream};
use turmoil::net::{TcpListener, TcpStream};

pub struct SimListener(TcpListener);

impl SimListener {
    pub async fn bind(port: u16) -> io::Result<Self> {
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await.map(Self)
    }
}

#[async_trait]
impl Listener for SimListener {
    async fn accept(&self) -> io::Result<Stream> {
        Ok(Box::new(self.0.accept().await?.0))
    }
}

/// Reaches this one simulated host under any name, as a wildcard DNS record does.
pub struct SimDial(pub String);

#[async_trait]
impl Dial for SimDial {
    async fn dial(&self, _host: &str, port: u16) -> io::Result<Stream> {
        Ok(Box::new(TcpStream::connect((self.0.as_str(), port)).await?))
    }
}
