//go:build broken

package broken

func _() string { return size }
