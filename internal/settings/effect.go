package settings

import (
	"fmt"
	"strings"
	"time"

	"github.com/go-rdma/rdma/internal/transport"
)

// Effect says what a value of a variable comes to, after rounding and in its plainest spelling.
// It is empty for a value that counts as unset, and for a name that is not a variable's.
func Effect(name, raw string) (string, error) {
	s, err := FromEnv(func(asked string) string {
		if asked == name {
			return raw
		}
		return ""
	})
	for _, v := range variables {
		if v.name == name && err == nil && trim(raw) != "" {
			return v.show(s, trim(raw)), nil
		}
	}
	return "", err
}

func showTransports(s *Settings, _ string) string {
	var names []string
	for _, kind := range []transport.Kind{transport.SharedMemory, transport.RDMA, transport.TCP} {
		if s.Transports.Has(kind) {
			names = append(names, kind.String())
		}
	}
	return strings.Join(names, ",")
}

func showUpgrade(s *Settings, _ string) string {
	if s.Upgrade == InBackground {
		return "background"
	}
	return "dial"
}

func showSpin(s *Settings, _ string) string {
	if s.Spin == 0 {
		return "off"
	}
	return s.Spin.String()
}

// showAckTimeout rounds down as a device does, to 4.096 µs times a power of two from 2 to 2³¹.
func showAckTimeout(s *Settings, _ string) string {
	const unit = 4096 * time.Nanosecond
	rounded := 2 * unit
	for rounded < unit<<31 && 2*rounded <= s.AckTimeout {
		rounded *= 2
	}
	return rounded.String()
}

func showTypeOfService(s *Settings, _ string) string {
	return fmt.Sprintf("%d (DSCP %d, ECN %d)", s.TypeOfService, s.TypeOfService>>2, s.TypeOfService&3)
}

func showDevices(s *Settings, _ string) string {
	if len(s.Devices) == 0 {
		return "all"
	}
	return strings.Join(s.Devices, ",")
}

func showAddressMap(_ *Settings, value string) string {
	pairs, _ := parsePairs(value) // it has been read before
	return showList(pairs)
}

func showList[T fmt.Stringer](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = item.String()
	}
	return strings.Join(texts, ",")
}

func showBudget(size Size) string {
	if size == unlimited {
		return "unlimited"
	}
	return size.String()
}

func showLog(s *Settings, _ string) string {
	if s.Log == LogOff {
		return "off"
	}
	return strings.ToLower(s.Log.String())
}
