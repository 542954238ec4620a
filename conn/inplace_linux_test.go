//go:build go1.25

package conn_test

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

// Using a channel of the bubble from outside would end the process.
func TestReadInPlaceKeepsItsFunctionInTheBubble(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, sharedMemory(t))
	message := testnet.Payload{Seed: 12, Size: 200}
	require.NoError(t, writeAll(a, message))
	synctest.Test(t, func(t *testing.T) {
		got, counts := make([]byte, message.Size), make(chan int, 2)
		done, err := conn.ReadInPlace(b, func(in *conn.Input) bool {
			n, _ := in.Receive(got[:100], false)
			counts <- n
			return in.Show(func(fd uintptr) {
				n, _ := unix.Read(int(fd), got[100:])
				counts <- n
			}) == 0
		})
		require.NoError(t, err)
		assert.True(t, done)
		assert.Equal(t, []int{100, 100}, []int{<-counts, <-counts})
		assert.Equal(t, message.Bytes(), got)
	})
}
