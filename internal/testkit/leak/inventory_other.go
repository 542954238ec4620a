//go:build !linux

package leak

func takeInventory() (inventory, error) { return inventory{}, nil }
