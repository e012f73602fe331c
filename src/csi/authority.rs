//! Takes the `:authority` header out of the kubelet's requests.
//!
//! The kubelet's plugin watcher sends the socket's path there. That is no valid authority, so h2 resets the stream
//! before any handler sees it, and h2 has no setting to allow it.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;

const PREFACE_BYTES: usize = 24;
/// HTTP/2's default limit on a frame, which the server does not raise.
const FRAME_BYTES: usize = 16 * 1024;
const HEADERS: u8 = 0x1;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;

/// `stream`, but no request that is read from it has an authority.
pub fn without(stream: UnixStream) -> impl AsyncRead + AsyncWrite + Unpin {
    let ((from_kubelet, to_kubelet), (filtered, to_server)) = (stream.into_split(), tokio::io::duplex(FRAME_BYTES));
    tokio::spawn(async move {
        if let Err(error) = filter(from_kubelet, to_server).await
            && error.kind() == io::ErrorKind::InvalidData
        {
            tracing::warn!("cannot read a request from the kubelet: {error}");
        }
    });
    tokio::io::join(filtered, to_kubelet)
}

/// Copies frames until either side ends. Header compression has state, so every block is decoded and encoded anew.
async fn filter(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let invalid = |what: String| io::Error::new(io::ErrorKind::InvalidData, what);
    let (mut decoder, mut encoder) = (loona_hpack::Decoder::new(), loona_hpack::Encoder::new());
    let mut preface = [0; PREFACE_BYTES];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    loop {
        let mut head = [0; 9];
        from.read_exact(&mut head).await?;
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize;
        if length > FRAME_BYTES {
            return Err(invalid(format!("a frame of {length} bytes")));
        }
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        if head[3] == HEADERS {
            // Go's gRPC uses no padding and no priority, and a kubelet's few headers fit one frame.
            if head[4] & !END_STREAM != END_HEADERS {
                return Err(invalid(format!("a HEADERS frame with flags {:#x}", head[4])));
            }
            let headers = decoder.decode(&payload).map_err(|error| invalid(error.to_string()))?;
            let kept = headers.iter().filter(|(name, _)| name != b":authority");
            payload = encoder.encode(kept.map(|(name, value)| (&name[..], &value[..])));
            head[..3].copy_from_slice(&(payload.len() as u32).to_be_bytes()[1..]);
        }
        to.write_all(&[&head, &payload[..]].concat()).await?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        [&[0, 0, payload.len() as u8, kind, END_HEADERS, 0, 0, 0, 1], payload].concat()
    }

    #[tokio::test]
    async fn the_authority_goes_from_each_request_and_all_else_stays() {
        let headers: [(&[u8], &[u8]); 3] = [(b":path", b"/a"), (b":authority", b"%2Fvar%2Flib"), (b"te", b"trailers")];
        let connection = |headers: &[(&[u8], &[u8])]| {
            let mut encoder = loona_hpack::Encoder::new();
            let mut request = || [frame(HEADERS, &encoder.encode(headers.to_vec())), frame(0, b"body")].concat();
            [vec![b'P'; PREFACE_BYTES], request(), request()].concat()
        };
        let mut output = Vec::new();
        let end = filter(&connection(&headers)[..], &mut output).await.unwrap_err();
        assert_eq!(end.kind(), io::ErrorKind::UnexpectedEof);
        assert_eq!(output, connection(&[headers[0], headers[2]]));
    }
}
