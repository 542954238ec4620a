// Package firewall tests streams behind a firewall that forgets idle flows.
package firewall
