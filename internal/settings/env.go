package settings

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/go-rdma/rdma/internal/transport"
)

// variables maps each variable to the code that stores its value, which is
// trimmed and not empty, and to the code that shows what has been stored.
var variables = []struct {
	name string
	set  func(s *Settings, value string) error
	show func(s *Settings, value string) string
}{
	{"RDMANET_TRANSPORTS", func(s *Settings, v string) (err error) { s.Transports, err = parseTransports(v); return }, showTransports},
	{"RDMANET_UPGRADE", func(s *Settings, v string) (err error) { s.Upgrade, err = ParseUpgrade(v); return }, showUpgrade},
	{"RDMANET_DOOR_DIR", func(s *Settings, v string) (err error) { s.DoorDir, err = ParseDoorDir(v); return },
		func(s *Settings, _ string) string { return s.DoorDir }},
	{"RDMANET_RING_SIZE", func(s *Settings, v string) (err error) { s.RingSize, err = parseRingSize(v); return },
		func(s *Settings, _ string) string { return s.RingSize.String() }},
	{"RDMANET_SETUP_TIMEOUT", func(s *Settings, v string) (err error) {
		s.SetupTimeout, err = parseDuration(v)
		s.AwaitSetup = true
		return err
	}, func(s *Settings, _ string) string { return s.SetupTimeout.String() }},
	{"RDMANET_SPIN", func(s *Settings, v string) (err error) { s.Spin, err = parseSpin(v); return }, showSpin},
	{"RDMANET_STALL_TIMEOUT", func(s *Settings, v string) (err error) { s.StallTimeout, err = parseDuration(v); return },
		func(s *Settings, _ string) string { return s.StallTimeout.String() }},
	{"RDMANET_ACK_TIMEOUT", func(s *Settings, v string) (err error) { s.AckTimeout, err = parseDuration(v); return }, showAckTimeout},
	{"RDMANET_TYPE_OF_SERVICE", func(s *Settings, v string) (err error) { s.TypeOfService, err = parseByte(v); return }, showTypeOfService},
	{"RDMANET_DEVICES", func(s *Settings, v string) (err error) { s.Devices, err = Devices(Fields(v)); return }, showDevices},
	{"RDMANET_DESTINATIONS", func(s *Settings, v string) (err error) { s.Destinations, err = parsePrefixes(v); return },
		func(s *Settings, _ string) string { return showList(s.Destinations) }},
	{"RDMANET_ADDRESS_MAP", func(s *Settings, v string) (err error) { s.MapAddress, err = parseAddressMap(v); return }, showAddressMap},
	{"RDMANET_MEMORY", func(s *Settings, v string) (err error) { s.Memory, err = parseBudget(v); return },
		func(s *Settings, _ string) string { return showBudget(s.Memory) }},
	{"RDMANET_PINNED_MEMORY", func(s *Settings, v string) (err error) { s.PinnedMemory, err = parseBudget(v); return },
		func(s *Settings, _ string) string { return showBudget(s.PinnedMemory) }},
	{"RDMANET_LOG", func(s *Settings, v string) (err error) { s.Log, err = parseLevel(v); return }, showLog},
}

// Variables returns the names of all variables.
func Variables() []string {
	names := make([]string, len(variables))
	for i, v := range variables {
		names[i] = v.name
	}
	return names
}

// FromEnv returns the defaults as changed by the variables that getenv reports.
// An empty variable counts as unset.
func FromEnv(getenv func(string) string) (*Settings, error) { return Default().WithEnv(getenv) }

// WithEnv is FromEnv for other defaults.
func (s Settings) WithEnv(getenv func(string) string) (*Settings, error) {
	for _, v := range variables {
		raw := getenv(v.name)
		if raw == "" {
			continue
		}
		if value := trim(raw); value != "" {
			if err := v.set(&s, value); err != nil {
				return nil, fmt.Errorf("%s=%q: %w", v.name, raw, err)
			}
		}
	}
	return &s, nil
}

// trim removes the quotes and carriage returns that env files hand through.
func trim(raw string) string { return strings.Trim(raw, " \t\r\n\u00a0\"',") }

// Fields splits a list at commas, semicolons, spaces and quotes.
func Fields(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return strings.ContainsRune(`,;"'`, r) || unicode.IsSpace(r) })
}

func squeeze(text string) string { return strings.ToLower(strings.Join(strings.Fields(text), "")) }

func parseTransports(list string) (transport.Set, error) {
	var set transport.Set
	for _, name := range Fields(list) {
		if isAll(name) {
			set = transport.All
			continue
		}
		kind, ok := transport.Parse(name)
		if !ok {
			return 0, fmt.Errorf("%q is not a transport; want a comma list of shm, rdma and tcp", name)
		}
		set |= transport.SetOf(kind)
	}
	if set == 0 {
		return 0, errors.New("want a comma list of shm, rdma and tcp")
	}
	return set, nil
}

// ParseUpgrade reads the name of a mode.
func ParseUpgrade(text string) (Upgrade, error) {
	switch squeeze(text) {
	case "dial":
		return InDial, nil
	case "background":
		return InBackground, nil
	}
	return 0, errors.New("want dial or background")
}

// ParseDoorDir returns the folder's absolute path, which a later Chdir does not change.
func ParseDoorDir(text string) (string, error) {
	if strings.HasPrefix(text, "~") || strings.HasPrefix(text, "$") {
		return "", errors.New("nothing has expanded this name: want the folder's full path")
	}
	return filepath.Abs(text)
}

const unlimited Size = 1 << 60

// parseBudget also takes the words that ulimit, systemd, Docker and cgroups have for no limit.
func parseBudget(text string) (Size, error) {
	switch squeeze(text) {
	case "unlimited", "infinity", "-1", "max":
		return unlimited, nil
	}
	return parseSize(text)
}

func parseRingSize(text string) (Size, error) {
	size, err := parseSize(text)
	if err != nil {
		return 0, err
	}
	return RoundRingSize(size)
}

// RoundRingSize checks a ring size and rounds it up to a power of two.
func RoundRingSize(size Size) (Size, error) {
	if size < MinRingSize || size > MaxRingSize {
		return 0, fmt.Errorf("want a size from %v to %v", MinRingSize, MaxRingSize)
	}
	rounded := MinRingSize
	for rounded < size {
		rounded *= 2
	}
	return rounded, nil
}

func parseDuration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(squeeze(text))
	if err != nil || d <= 0 {
		return 0, errors.New("want a time above zero with its unit, such as 250ms or 2s")
	}
	return d, nil
}

func parseSpin(text string) (time.Duration, error) {
	switch squeeze(text) {
	case "off", "no", "false", "none":
		return 0, nil
	case "on", "yes", "true":
		return Default().Spin, nil
	}
	d, err := time.ParseDuration(squeeze(text))
	if err != nil || d < 0 {
		return 0, errors.New("want off, or a time with its unit, such as 50us")
	}
	return d, nil
}

func parseLevel(text string) (slog.Level, error) {
	switch squeeze(text) {
	case "off", "no", "false", "none", "0":
		return LogOff, nil
	case "error":
		return slog.LevelError, nil
	case "warn", "warning":
		return slog.LevelWarn, nil
	case "info", "on", "yes", "true", "1":
		return slog.LevelInfo, nil
	case "debug":
		return slog.LevelDebug, nil
	}
	return 0, errors.New("want off, warn, info or debug")
}

func parseByte(text string) (uint8, error) {
	digits, base := squeeze(text), 10
	if hex, ok := strings.CutPrefix(digits, "0x"); ok {
		digits, base = hex, 16
	}
	n, err := strconv.ParseUint(digits, base, 8)
	if err != nil {
		return 0, errors.New("want a number from 0 to 255, such as 106 or 0x6a")
	}
	return uint8(n), nil
}

// parsePrefix reads a prefix, or an address as the prefix that holds it alone.
func parsePrefix(text string) (netip.Prefix, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()), nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("%q is not an address or a prefix such as 10.1.0.0/16", text)
	}
	return prefix.Masked(), nil
}

func parsePrefixes(list string) ([]netip.Prefix, error) {
	var prefixes []netip.Prefix
	for _, text := range Fields(list) {
		prefix, err := parsePrefix(text)
		if err != nil {
			return nil, err
		}
		prefixes = append(prefixes, prefix)
	}
	return prefixes, nil
}

type pair struct{ from, to netip.Prefix }

func (p pair) String() string { return p.from.String() + "=" + p.to.String() }

func parsePairs(list string) ([]pair, error) {
	var pairs []pair
	for words := Fields(strings.ReplaceAll(list, "=", " = ")); len(words) > 0; words = words[3:] {
		if len(words) < 3 || words[1] != "=" {
			return nil, errors.New("want a comma list of TCP=RDMA prefix pairs, such as 10.0.0.0/24=192.168.7.0/24")
		}
		from, fromErr := parsePrefix(words[0])
		to, toErr := parsePrefix(words[2])
		if fromErr != nil {
			return nil, fromErr
		}
		if toErr != nil {
			return nil, toErr
		}
		if from.Bits() != to.Bits() || from.Addr().Is4() != to.Addr().Is4() {
			return nil, fmt.Errorf("%v and %v differ in length or family; want two prefixes of one size", from, to)
		}
		pairs = append(pairs, pair{from, to})
	}
	return pairs, nil
}

// parseAddressMap reads pairs of prefixes. The first pair that holds an address
// maps it: the prefix is replaced and the rest is kept.
func parseAddressMap(list string) (func(netip.Addr) netip.Addr, error) {
	pairs, err := parsePairs(list)
	if err != nil {
		return nil, err
	}
	return func(addr netip.Addr) netip.Addr {
		for _, p := range pairs {
			if p.from.Contains(addr) {
				bytes, from, to := addr.AsSlice(), p.from.Addr().AsSlice(), p.to.Addr().AsSlice()
				for i := range bytes {
					bytes[i] ^= from[i] ^ to[i]
				}
				addr, _ = netip.AddrFromSlice(bytes)
				break
			}
		}
		return addr
	}, nil
}
