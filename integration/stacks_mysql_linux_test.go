package integration

import (
	"context"
	"database/sql"
	"io"
	"net"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

func TestMySQLPool(t *testing.T) {
	t.Run("net", func(t *testing.T) { checkMySQLPool(t, testnet.Plain()) })
	t.Run("tcp", func(t *testing.T) { checkMySQLPool(t, testnet.TCP()) })
	t.Run("shm", func(t *testing.T) { checkMySQLPool(t, testnet.SharedMemory(t)) })
	t.Run("sim", func(t *testing.T) { checkMySQLPool(t, testnet.Sim(t, 1)) })
}

func TestRDMAMySQLPool(t *testing.T) { checkMySQLPool(t, testnet.RDMA(t)) }

// The driver does not repeat a statement that it has sent, so one on a closed connection fails.
func checkMySQLPool(t *testing.T, n testnet.Network) {
	t.Helper()
	leak.Check(t)
	l, accepted := n.Listener(t), make(chan net.Conn, 8)
	serving := start(func() error {
		return serveEach(l, func(c net.Conn) {
			accepted <- c
			serveMySQL(c)
		})
	})

	var dialed []net.Conn
	config := mysql.NewConfig()
	config.Net, config.Addr, config.Logger = "tcp", l.Addr().String(), &mysql.NopLogger{}
	config.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		c, err := n.Dial(ctx, network, address)
		if err == nil {
			closeIfStuck(t, c)
			dialed = append(dialed, c)
		}
		return c, err
	}
	connector, err := mysql.NewConnector(config)
	require.NoError(t, err)
	db := sql.OpenDB(connector)
	defer db.Close()

	for round := range 3 {
		for range 5 {
			_, err := db.ExecContext(t.Context(), "DO 1")
			require.NoError(t, err)
		}
		require.Len(t, dialed, round+1, "a live connection is kept")
		server := <-accepted
		n.RequireTransport(t, dialed[round], server)
		require.NoError(t, server.Close())
		requireSight(t, dialed[round], seenEnd)
	}
	require.NoError(t, l.Close())
	assert.ErrorIs(t, await(t, serving), net.ErrClosed)
}

// serveMySQL greets a client, and answers its login and each command with OK.
func serveMySQL(c net.Conn) {
	const (
		greeting = "\x0a8.0.0\x00" + // the versions of the protocol and the server
			"\x01\x00\x00\x00" + "12345678\x00" + // the connection's id, and the challenge's start
			"\x01\x82" + "\x21" + "\x02\x00" + "\x08\x00" + // protocol 4.1, UTF-8, autocommit, plug-ins
			"\x15" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00" + "123456789012\x00" + "mysql_native_password\x00"
		ok = "\x00\x00\x00\x02\x00\x00\x00"
	)
	// A packet starts with a length of three bytes, and its number in the exchange.
	send := func(number byte, body string) error {
		return write(c, append([]byte{byte(len(body)), 0, 0, number}, body...))
	}
	var head [4]byte
	for err := send(0, greeting); err == nil; err = send(head[3]+1, ok) {
		if _, err := io.ReadFull(c, head[:]); err != nil {
			return
		}
		if _, err := io.CopyN(io.Discard, c, int64(head[0])|int64(head[1])<<8|int64(head[2])<<16); err != nil {
			return
		}
	}
}
