package network

import (
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/bench/internal/trial"
)

// An SMC socket that has fallen back is the TCP socket under it.
func TestAnAnswerByTCPFailsAnSMCTrial(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	client, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	defer client.Close()
	server, err := l.Accept()
	require.NoError(t, err)
	defer server.Close()

	smcClient.conn = client.(*net.TCPConn)
	defer func() { smcClient.conn = nil }()
	_, err = SMC.Audit(trial.Setup{})
	require.NoError(t, err)
	_, err = io.WriteString(server, "answer")
	require.NoError(t, err)
	_, err = io.ReadFull(client, make([]byte, len("answer")))
	require.NoError(t, err)
	_, err = SMC.Audit(trial.Setup{})
	assert.ErrorContains(t, err, "fell back to TCP")
}
