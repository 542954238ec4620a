package rdmanet

import (
	"io"
	"net"
	"time"
)

// Conn is what every connection on a TCP network offers, whatever its transport.
// A *net.TCPConn is one too, so code that asserts *net.TCPConn can assert Conn.
//
// The methods mean what they mean there. The socket options apply to the TCP
// connection that runs beside a faster transport.
type Conn interface {
	net.Conn
	io.ReaderFrom
	io.WriterTo

	CloseRead() error
	CloseWrite() error
	SetKeepAlive(keepalive bool) error
	SetKeepAliveConfig(config net.KeepAliveConfig) error
	SetKeepAlivePeriod(d time.Duration) error
	SetLinger(sec int) error
	SetNoDelay(noDelay bool) error
	SetReadBuffer(bytes int) error
	SetWriteBuffer(bytes int) error
}

// WriteBuffers writes and consumes v, like v.WriteTo(c). On every transport the
// buffers travel together, and no other write comes between them.
func WriteBuffers(c net.Conn, v *net.Buffers) (int64, error) {
	if ours, ok := c.(buffersWriter); ok {
		return ours.WriteBuffers(v)
	}
	return v.WriteTo(c)
}

// buffersWriter is a connection of ours, or grpcdial's wrapper of one.
type buffersWriter interface {
	WriteBuffers(v *net.Buffers) (int64, error)
}
