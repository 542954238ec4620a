package settings

import (
	"fmt"
	"slices"
	"strings"
)

// Devices checks a list of device names. It returns a copy, or nil for every
// device if the list holds "all".
func Devices(names []string) ([]string, error) {
	for _, name := range names {
		if i := strings.IndexAny(name, "^=*?"); i >= 0 {
			return nil, fmt.Errorf("%q holds %q; want all, or whole device names such as mlx5_0", name, name[i])
		}
		if i := strings.IndexAny(name, ":/"); i > 0 {
			return nil, fmt.Errorf("%q names a port, which the routing table chooses; want the device alone, as in %q", name, name[:i])
		} else if i == 0 || name == "" {
			return nil, fmt.Errorf("%q is not a device's name; want all, or names such as mlx5_0", name)
		}
	}
	if slices.ContainsFunc(names, isAll) {
		return nil, nil
	}
	return slices.Clone(names), nil
}

func isAll(word string) bool { return strings.EqualFold(word, "all") }
