package settings_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

// with returns the settings when one variable is set.
func with(name, value string) (*settings.Settings, error) {
	return settings.FromEnv(func(asked string) string {
		if asked == name {
			return value
		}
		return ""
	})
}

func TestOrdinarySpellings(t *testing.T) {
	type S = settings.Settings
	for _, c := range []struct {
		name      string
		change    func(*S)
		spellings []string
	}{
		{"RDMANET_TRANSPORTS", func(*S) {}, []string{"", " ", `""`, "\r\n", "shm,rdma,tcp", "All"}},
		{"RDMANET_DEVICES", func(*S) {}, []string{"all", "ALL", `"all"`, "mlx5_0,all"}},
		{"RDMANET_PINNED_MEMORY", func(s *S) { s.PinnedMemory = settings.TiB }, []string{"1T", "1 TiB", "1tb", "1024G"}},
		{
			"RDMANET_TRANSPORTS", func(s *S) { s.Transports = transport.SetOf(transport.RDMA, transport.TCP) },
			[]string{"rdma,tcp", "TCP, RDMA", " rdma tcp ", "rdma;tcp", `"rdma","tcp"`, "'rdma', 'tcp'", "rdma,,tcp,", "tcp,rdma,tcp", "'Rdma,tcp'\r", "rdma,\u00a0tcp"},
		},
		{
			"RDMANET_RING_SIZE", func(s *S) { s.RingSize = 256 * settings.KiB },
			[]string{"262144", "256K", "256k", "256KiB", "256 KiB", "256kb", "256Ki", "0.25M", "262144 B", "200K", "131073"},
		},
		{"RDMANET_RING_SIZE", func(s *S) { s.RingSize = settings.MinRingSize }, []string{"64"}},
		{"RDMANET_RING_SIZE", func(s *S) { s.RingSize = settings.MaxRingSize }, []string{"64M"}},
		{"RDMANET_PINNED_MEMORY", func(s *S) { s.PinnedMemory = 6 * settings.GiB }, []string{"6G", "6 gib", "6144Mi"}},
		{"RDMANET_PINNED_MEMORY", func(s *S) { s.PinnedMemory = 1 << 60 }, []string{"Unlimited", "infinity", "-1"}},
		{
			"RDMANET_MEMORY", func(s *S) { s.Memory = 512 * settings.MiB },
			[]string{"512M", "512m", "512Mi", "512 MiB", "512MB", "512mb", "0.5G", ".5Gi", "524288k", "536870912", "+512M", "5.36870912e8", `"512M"`, "'512 M'\r\n", "512\u00a0MiB", "512\tM"},
		},
		{"RDMANET_MEMORY", func(s *S) { s.Memory = 1 << 60 }, []string{"unlimited", "UNLIMITED", "infinity", "-1", "max"}},
		{"RDMANET_SETUP_TIMEOUT", func(s *S) { s.SetupTimeout, s.AwaitSetup = 1500*time.Millisecond, true }, []string{"1.5s", "1500ms", "1500 MS", "1s 500ms"}},
		{"RDMANET_STALL_TIMEOUT", func(s *S) { s.StallTimeout = time.Minute }, []string{"1m", "60S"}},
		{"RDMANET_ACK_TIMEOUT", func(s *S) { s.AckTimeout = 4 * time.Millisecond }, []string{"4ms"}},
		{"RDMANET_SPIN", func(s *S) { s.Spin = 7 * time.Microsecond }, []string{"7us", "7µs", "7 US"}},
		{"RDMANET_SPIN", func(s *S) { s.Spin = 0 }, []string{"0", "0s", "off", "OFF", "False", "no", "none"}},
		{"RDMANET_SPIN", func(*S) {}, []string{"on", "Yes", "TRUE"}},
		{"RDMANET_TYPE_OF_SERVICE", func(s *S) { s.TypeOfService = 106 }, []string{"106", "0106", "0x6a", "0X6A"}},
		{"RDMANET_DEVICES", func(s *S) { s.Devices = []string{"mlx5_0", "rocep1s0F1"} }, []string{"mlx5_0,rocep1s0F1", " mlx5_0, rocep1s0F1 ", `"mlx5_0","rocep1s0F1"`}},
		{
			"RDMANET_DESTINATIONS", func(s *S) {
				s.Destinations = []netip.Prefix{
					netip.MustParsePrefix("10.1.0.0/16"), netip.MustParsePrefix("192.0.2.7/32"), netip.MustParsePrefix("fd00::/8"),
				}
			},
			[]string{"10.1.0.0/16,192.0.2.7/32,fd00::/8", "10.1.2.3/16 192.0.2.7 FD00::1/8", "10.1.0.0/16, ::ffff:192.0.2.7, fd00::/8"},
		},
	} {
		want := settings.Default()
		c.change(&want)
		for _, spelling := range c.spellings {
			got, err := with(c.name, spelling)
			if assert.NoError(t, err) {
				assert.Equal(t, want, *got, "%s=%q", c.name, spelling)
			}
		}
	}
}

func TestEffectIsWhatAValueComesTo(t *testing.T) {
	here, err := os.Getwd()
	require.NoError(t, err)
	cases := map[string][2]string{
		"RDMANET_TRANSPORTS":      {"TCP; All", "shm,rdma,tcp"},
		"RDMANET_UPGRADE":         {"'Background'\r", "background"},
		"RDMANET_DOOR_DIR":        {"doors/", filepath.Join(here, "doors")},
		"RDMANET_RING_SIZE":       {"200k", "256 KiB"},
		"RDMANET_SETUP_TIMEOUT":   {"1500 MS", "1.5s"},
		"RDMANET_SPIN":            {"yes", "100µs"},
		"RDMANET_STALL_TIMEOUT":   {"0.5s", "500ms"},
		"RDMANET_ACK_TIMEOUT":     {"4ms", "2.097152ms"},
		"RDMANET_TYPE_OF_SERVICE": {"0x6a", "106 (DSCP 26, ECN 2)"},
		"RDMANET_DEVICES":         {"mlx5_0 ALL", "all"},
		"RDMANET_DESTINATIONS":    {"10.1.2.3/16 192.0.2.7", "10.1.0.0/16,192.0.2.7/32"},
		"RDMANET_ADDRESS_MAP":     {"10.0.0.9/24 = 192.168.7.1/24", "10.0.0.0/24=192.168.7.0/24"},
		"RDMANET_MEMORY":          {"0.5gb", "512 MiB"},
		"RDMANET_PINNED_MEMORY":   {"-1", "unlimited"},
		"RDMANET_LOG":             {"1", "info"},
	}
	for _, name := range settings.Variables() {
		require.Contains(t, cases, name)
		effect, err := settings.Effect(name, cases[name][0])
		require.NoError(t, err)
		assert.Equal(t, cases[name][1], effect, name)
	}
}

func TestNonsenseIsAnErrorThatNamesTheVariable(t *testing.T) {
	for name, values := range map[string][]string{
		"RDMANET_TRANSPORTS":      {"udp", "rdma,tpc", "unknown", ";"},
		"RDMANET_RING_SIZE":       {"big", "K", "0", "-4K", "63", "65M", "1T", "NaN", "Inf", "1e30"},
		"RDMANET_PINNED_MEMORY":   {"lots", "-2", "0.5", "8MM", "99999999999G"},
		"RDMANET_MEMORY":          {"0", "off", "10%", "1,5G", "1,024M", "1.024.000", "512 megabytes", "1G 512M", "M", "-512M", "$MEMORY", "512M # rings"},
		"RDMANET_SETUP_TIMEOUT":   {"5", "0", "-1s", "soon"},
		"RDMANET_STALL_TIMEOUT":   {"750", "0s"},
		"RDMANET_ACK_TIMEOUT":     {"14"},
		"RDMANET_DEVICES":         {"rxe0:1", "all,mlx5_0:1", "mlx5_0/1", ":1", "^mlx5_0", "=mlx5_0", "mlx5_*"},
		"RDMANET_SPIN":            {"50", "-1us", "maybe"},
		"RDMANET_TYPE_OF_SERVICE": {"256", "-1", "0x", "0x100", "1.5"},
		"RDMANET_DESTINATIONS":    {"example.com", "10.0.0.0/33", "10.0.0.0/8,10.1"},
		"RDMANET_ADDRESS_MAP": {
			"10.0.0.0/24", "10.0.0.0/24=", "=10.0.0.0/24", "10.0.0.0/24=192.168.0.0/16", "10.0.0.0/24=fd00::/24",
			"here=10.0.0.1", "10.0.0.1=there", "10.0.0.1=10.0.0.2=10.0.0.3",
		},
	} {
		for _, value := range values {
			_, err := with(name, value)
			assert.ErrorContains(t, err, fmt.Sprintf("%s=%q: ", name, value))
		}
	}
}

func TestAddressMapReplacesTheFirstPrefixThatFits(t *testing.T) {
	s, err := with("RDMANET_ADDRESS_MAP",
		"10.0.0.9=172.16.0.1, 10.0.0.0/24 = 192.168.7.0/24; 10.8.0.0/13=10.16.0.0/13 fd00:1::/64=fd00:2::/64")
	require.NoError(t, err)
	for from, to := range map[string]string{
		"10.0.0.9":   "172.16.0.1",
		"10.0.0.77":  "192.168.7.77",
		"10.15.3.4":  "10.23.3.4",
		"10.0.1.77":  "10.0.1.77",
		"fd00:1::42": "fd00:2::42",
	} {
		assert.Equal(t, to, s.RDMAAddr(netip.MustParseAddr(from)).String())
	}
}

func TestMapAddressMayDeclineOrReturnAMappedIPv4(t *testing.T) {
	addr := netip.MustParseAddr("10.0.0.1")
	var s settings.Settings
	assert.Equal(t, addr, s.RDMAAddr(addr))
	s.MapAddress = func(netip.Addr) netip.Addr { return netip.Addr{} }
	assert.Equal(t, addr, s.RDMAAddr(addr))
	s.MapAddress = func(netip.Addr) netip.Addr { return netip.MustParseAddr("::ffff:10.0.0.2") }
	assert.Equal(t, addr.Next(), s.RDMAAddr(addr))
}

func TestRingSizeBoundsAreTheRings(t *testing.T) {
	assert.EqualValues(t, ringbuf.MinSize, settings.MinRingSize)
	assert.EqualValues(t, ringbuf.MaxSize, settings.MaxRingSize)
}

func TestSizesPrintAsTheyAreRead(t *testing.T) {
	for size, text := range map[settings.Size]string{1: "1 B", 1025: "1025 B", 1536 << 10: "1536 KiB", 8 << 20: "8 MiB", 3 << 30: "3 GiB"} {
		assert.Equal(t, text, size.String())
		s, err := with("RDMANET_PINNED_MEMORY", text)
		require.NoError(t, err)
		assert.Equal(t, size, s.PinnedMemory)
	}
}
