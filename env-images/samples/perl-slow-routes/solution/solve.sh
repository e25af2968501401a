#!/bin/sh
cat > /app/report.pl <<'EOF'
use strict;
use warnings;

my (%times, %median);
while (<STDIN>) {
    my ($route, $time) = m{^[A-Z]+ (/[^\s?]*)\S* \d{3} (\d+)ms$} or next;
    $route =~ s{/\d+(?=/|$)}{/:id}g;
    push @{ $times{$route} }, $time;
}
$median{$_} = (sort { $a <=> $b } @{ $times{$_} })[$#{ $times{$_} } / 2] for keys %times;
for my $route (sort { $median{$b} <=> $median{$a} or $a cmp $b } keys %times) {
    print "$route ", scalar(@{ $times{$route} }), " $median{$route}\n";
}
EOF
