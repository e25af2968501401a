//! Carries TCP connections on the sandbox's loopback over calls, in either direction.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use rollfarm_proto::guest::failure::Cause;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::wire::frame::{Kind, MAX_CHUNK};
use crate::wire::serve::{Answer, DONE, Sink, Source, failure};

#[derive(Default)]
pub struct Ports(RefCell<HashMap<u16, Rc<TcpListener>>>);

impl Ports {
    fn listener(&self, port: u16) -> io::Result<Rc<TcpListener>> {
        let mut listeners = self.0.borrow_mut();
        if let Some(listener) = listeners.get(&port) {
            return Ok(listener.clone());
        }
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        listener.set_nonblocking(true)?;
        Ok(listeners.entry(port).or_insert(Rc::new(TcpListener::from_std(listener)?)).clone())
    }

    pub async fn accept(&self, port: u32, source: Source, sink: &Sink) -> Answer {
        let open = async |port| Ok(self.listener(port)?.accept().await?.0);
        relay(port, open, source, sink).await
    }
}

pub async fn connect(port: u32, source: Source, sink: &Sink) -> Answer {
    let open = async |port| {
        let addresses: [SocketAddr; 2] =
            [(Ipv6Addr::LOCALHOST, port).into(), (Ipv4Addr::LOCALHOST, port).into()];
        TcpStream::connect(&addresses[..]).await
    };
    relay(port, open, source, sink).await
}

async fn relay(
    port: u32,
    open: impl AsyncFnOnce(u16) -> io::Result<TcpStream>,
    source: Source,
    sink: &Sink,
) -> Answer {
    let carry = async {
        let connection = open(u16::try_from(port).map_err(io::Error::other)?).await?;
        connection.set_nodelay(true)?;
        let _ = sink.send(Kind::Started, Bytes::new()).await;
        copy(connection, source, sink).await;
        io::Result::Ok(())
    };
    tokio::select! {
        carried = carry => match carried {
            Ok(()) => DONE,
            Err(error) => Err(failure(Cause::Request, format_args!("port {port}: {error}"))),
        },
        () = sink.cancelled() => DONE,
    }
}

/// Returns once both directions have ended.
async fn copy(mut connection: TcpStream, mut source: Source, sink: &Sink) {
    let (mut reader, mut writer) = connection.split();
    let inward = async {
        while let Some(data) = source.next().await
            && writer.write_all(&data).await.is_ok()
        {}
        let _ = writer.shutdown().await;
    };
    let outward = async {
        loop {
            let mut chunk = BytesMut::with_capacity(MAX_CHUNK);
            let length = reader.read_buf(&mut chunk).await.unwrap_or(0);
            if sink.send(Kind::Stdout, chunk.freeze()).await.is_err() || length == 0 {
                break;
            }
        }
    };
    tokio::join!(inward, outward);
}
