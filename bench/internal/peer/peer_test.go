package peer

import (
	"net/netip"
	"os"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
)

// output returns what UCX 1.13.1, rdma-core 44 or perftest 4.5 printed.
func output(t *testing.T, name string) string {
	b, err := os.ReadFile("testdata/" + name + ".txt")
	require.NoError(t, err)
	return string(b)
}

func parseBulk(output string, count uint64) (trial.Timing, error) {
	return parseWriteBW(output, count, 64*settings.KiB)
}

// Each result is checked against another column than the one that is parsed.

func TestUCXEchoIsAWholeRoundTrip(t *testing.T) {
	timing, err := parseUCXEcho(output(t, "stream_lat"), 2000)
	require.NoError(t, err)
	assert.InEpsilon(t, 2*0.156e-6, 1/timing.Rate(), 0.005)
	assert.InDelta(t, 292*time.Nanosecond, timing.P50, 1)
}

func TestUCXMegabytesAreBinary(t *testing.T) {
	timing, err := parseUCXOneWay(output(t, "stream_bw"), 2000)
	require.NoError(t, err)
	assert.InEpsilon(t, 31398.25*(1<<20), timing.Rate()*65536, 0.0001)
	assert.Zero(t, timing.P50)
}

func TestRStreamIsAWholeRoundTrip(t *testing.T) {
	timing, err := parseRStream(output(t, "rstream"), 200)
	require.NoError(t, err)
	assert.InDelta(t, 0.21, timing.Elapsed.Seconds(), 0.005)
}

func TestWriteBWMegabytesAreBinary(t *testing.T) {
	timing, err := parseBulk(output(t, "ib_write_bw"), 100)
	require.NoError(t, err)
	assert.InEpsilon(t, 0.000344e6, timing.Rate(), 0.005)
}

func TestOutputWithoutAResultIsAnError(t *testing.T) {
	for _, text := range []string{
		"",
		"rpoll: Connection refused\nname      bytes   xfers   iters   total       time     Gb/sec    usec/xfer\n",
		ucxHeading + "\n   8,0.000,0.000,0.000,inf,inf,inf,inf\n",
		" #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n Completion with error at client\n",
	} {
		for _, parse := range []func(string, uint64) (trial.Timing, error){parseUCXEcho, parseUCXOneWay, parseRStream, parseBulk} {
			_, err := parse(text, 8)
			assert.ErrorIs(t, err, errNoResult, text)
		}
	}
}

func TestFindPort(t *testing.T) {
	class := fstest.MapFS{
		"infiniband/mlx5_0/ports/1/gids/0":    {Data: []byte("0000:0000:0000:0000:0000:0000:0000:0000\n")},
		"infiniband/mlx5_1/ports/1/gids/3":    {Data: []byte("0000:0000:0000:0000:0000:ffff:c000:0201\n")},
		"net/ib1/device/infiniband/mlx4_0/fw": {},
		"net/ib1/dev_port":                    {Data: []byte("1\n")},
	}
	port, err := findPort(class, netip.MustParseAddr("192.0.2.1"), "eth0")
	require.NoError(t, err)
	assert.Equal(t, devicePort{"mlx5_1", "1"}, port)

	port, err = findPort(class, netip.MustParseAddr("192.0.2.9"), "ib1")
	require.NoError(t, err)
	assert.Equal(t, devicePort{"mlx4_0", "2"}, port)

	_, err = findPort(class, netip.MustParseAddr("192.0.2.9"), "eth1")
	assert.ErrorContains(t, err, "192.0.2.9")
}
